"""Gradients as return values, custom gradients, and checking them."""

from sampan.core.autograd import Function, grad, gradcheck
from sampan.core.tensor.gradients import RowGradient

__all__ = ["Function", "RowGradient", "grad", "gradcheck"]
