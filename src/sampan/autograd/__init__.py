"""Gradients as return values, custom gradients, and checking them."""

from sampan.autograd import functional
from sampan.core.autograd import (
    Function,
    detect_anomaly,
    enable_grad,
    grad,
    gradcheck,
    no_grad,
    once_differentiable,
    set_detect_anomaly,
    set_grad_enabled,
)
from sampan.core.tensor.gradients import RowGradient, backward

__all__ = [
    "Function",
    "RowGradient",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "no_grad",
    "once_differentiable",
    "set_detect_anomaly",
    "set_grad_enabled",
]
