"""Dropout."""

from __future__ import annotations

from sampan.core.creation import rand
from sampan.core.deferred.calls import recorded
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import laid_out_like
from sampan.ir.sizes import describe
from sampan.nn.functional.overwriting import applied


@recorded
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the expected value."""
    check_probability("dropout", p)
    return _dropped(input, p, input.shape, inplace) if training and p else input


@recorded
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels, in a batch of images."""
    check_probability("dropout2d", p)
    if input.ndim != 4:
        raise ValueError(
            f"dropout2d: input {describe(input.shape)} must have the shape "
            "(batch, channels, height, width)"
        )
    return _dropped(input, p, (*input.shape[:2], 1, 1), inplace) if training and p else input


def check_probability(owner: str, p: float, name: str = "the probability") -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{owner}: {name} {p} is not between 0 and 1")


def require_floats(owner: str, input: Tensor) -> None:
    if not input.is_floating_point():
        raise TypeError(f"{owner}: the input must be floating point, not {input.dtype.name}")


def _dropped(input: Tensor, p: float, mask_shape: tuple[int, ...], inplace: bool) -> Tensor:
    require_floats("dropout", input)
    is_kept = rand(mask_shape, device=input.device) >= p
    scale = 1 / (1 - p) if p < 1 else 0.0
    return applied(lambda x: laid_out_like(where(is_kept, x * scale, 0.0), [x]), input, inplace)
