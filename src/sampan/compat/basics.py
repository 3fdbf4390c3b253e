"""The names of `torch` itself that only programs written for PyTorch need."""

from __future__ import annotations

import sampan

__all__ = ["__version__"]

__version__ = f"2.13.0+sampan.{sampan.__version__}"  # programs choose their paths by PyTorch's


def adapt_tensors() -> None:
    """Give `Tensor` the habits of PyTorch's that Sampan's own programs are better off without."""
