"""Gradients as return values."""

from sampan.core.autograd import grad

__all__ = ["grad"]
