"""Gradients as return values, custom gradients, and checking them."""

from sampan.core.autograd import grad
from sampan.core.custom import Function
from sampan.core.gradcheck import gradcheck
from sampan.core.tensor.sparse import RowGradient

__all__ = ["Function", "RowGradient", "grad", "gradcheck"]
