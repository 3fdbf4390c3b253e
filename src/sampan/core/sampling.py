"""Random draws that are composed of the plain ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from sampan.core.checks import require
from sampan.core.creation import Options, like, rand, randint, randn, require_exact, zeros_like
from sampan.core.deferred.calls import recorded
from sampan.core.draws import Generator
from sampan.core.functions import where
from sampan.core.promotion import as_dtype, as_size, broadcast_shape
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import laid_out_like
from sampan.ir import dtypes
from sampan.ir.primitives.elementwise import Failure
from sampan.ir.sizes import describe, example

_BAD_WEIGHTS = Failure(ValueError, "multinomial: a weight is negative, infinite or NaN")
_FEW_WEIGHTS = Failure(ValueError, "multinomial: a row has too few positive weights to draw from")


@recorded
def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal draws, in the shape `size` or that of `mean` and `std`. No gradient reaches those."""
    requires_grad = options.pop("requires_grad", False)
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if (size is None) != bool(tensors):
        raise TypeError("normal: give a size with two numbers, and none with a tensor")
    if not isinstance(std, Tensor) and std < 0:
        raise ValueError(f"normal: the standard deviation {std} is negative")
    shape: Any = size
    if tensors:
        shape = broadcast_shape("normal", [x.shape for x in tensors])
        options = like(tensors[0], options)
    return (randn(shape, generator=generator, **options) * std + mean).requires_grad_(requires_grad)


@recorded
def randint_like(
    input: Tensor, low: int = 0, high: int | None = None, **options: Unpack[Options]
) -> Tensor:
    """`randint` in the shape and dtype of `input`, on its device."""
    return laid_out_like(randint(low, high, input.shape, **like(input, options)), [input])


@recorded
def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, in a random order."""
    dtype = as_dtype(options.pop("dtype", None) or dtypes.int64)
    require_exact("randperm", 0, example(as_size(n)) - 1, dtype)
    return randint(2**62, (n,), generator=generator, **options).argsort().to(dtype)


@recorded
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """For a vector of weights, or each row of them, positions drawn in proportion to those."""
    if input.ndim not in (1, 2) or input.shape[-1] == 0 or num_samples < 1:
        raise ValueError(
            f"multinomial: needs a vector or matrix of weights and a positive num_samples, "
            f"but got shape {describe(input.shape)} and {num_samples}"
        )
    # With float32's 24 random bits, classes of almost no weight would be drawn far too often.
    weights = input.detach().double()
    weights = require((weights >= 0) & weights.isfinite(), _BAD_WEIGHTS, weights)
    needed = 1 if replacement else num_samples
    weights = require((weights > 0).sum(-1) >= needed, _FEW_WEIGHTS, weights)
    if num_samples > needed:
        return _with_replacement(weights, num_samples, generator)
    # Classes arrive after exponential waits, at the rates of their weights; the first are drawn.
    uniform = rand(weights.shape, generator=generator, **like(weights, {}))
    speeds = where(weights > 0, weights / (-uniform).log1p().abs(), -1.0)
    return speeds.argmax(-1, keepdim=True) if needed == 1 else speeds.topk(needed).indices


def _with_replacement(weights: Tensor, count: int, generator: Generator | None) -> Tensor:
    """A binary search of the running totals, for each sample."""
    totals, last = weights.cumsum(-1), int(weights.shape[-1]) - 1
    uniform = rand(*weights.shape[:-1], count, generator=generator, **like(weights, {}))
    targets = uniform * totals[..., -1:]
    found = zeros_like(targets, dtype=dtypes.int64)  # how many totals are at most the target
    for power in reversed(range(last.bit_length())):
        further = (found + 2**power).clamp(max=last)
        found = where(totals.gather(-1, further - 1) <= targets, further, found)
    return found
