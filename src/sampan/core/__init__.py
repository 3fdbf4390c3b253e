"""Tensors, devices, autograd, random numbers, `scan` and `compile`. `sampan` exports them."""

__all__: list[str] = []
