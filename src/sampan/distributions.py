"""The probability distributions that autoencoders and samplers use, as in PyTorch.

They compute on 16-bit parameters in float32, and round their results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sampan.core.functions import require
from sampan.core.operations import broadcast_shape, finfo, floating
from sampan.core.random import bernoulli, multinomial, randn_like
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import as_tensor
from sampan.core.tensor.decorators import in_float32, widened
from sampan.core.tensor.recording import recorded
from sampan.ir.primitives.elementwise import Failure
from sampan.nn import functional as F

__all__ = ["Bernoulli", "Categorical", "Independent", "Normal", "kl_divergence"]

_LOG_ROOT_TAU = math.log(math.tau) / 2
_NEGATIVE_SCALE = Failure(ValueError, "Normal: a scale is negative; it is a standard deviation")
_NO_PROBABILITY = Failure(
    ValueError, "a distribution's probs must be from 0 to 1; give scores as logits="
)
_NO_CLASS = Failure(ValueError, "Categorical: log_prob takes whole class numbers")


class Normal:
    """Independent normal variables, with means `loc` and standard deviations `scale`."""

    def __init__(self, loc: Tensor | float, scale: Tensor | float) -> None:
        self.loc, self.scale = _broadcast(loc, scale)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws through which gradients reach `loc` and `scale`."""
        return _normal_draws(self.loc, self.scale, sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return _normal_log_prob(self.loc, self.scale, value)

    def entropy(self) -> Tensor:
        return _normal_entropy(self.scale)


class Bernoulli:
    """Independent ones and zeros, from either the `probs` or the `logits` of a one."""

    def __init__(
        self, probs: Tensor | float | None = None, logits: Tensor | float | None = None
    ) -> None:
        [given] = _broadcast(_either("Bernoulli", probs, logits))
        self._dtype, given = floating(given.dtype), widened(given)
        self.probs = given.sigmoid() if probs is None else given
        self.logits = given
        if probs is not None:
            inside = _inside(_checked_probs(given))
            self.logits = inside.log() - (-inside).log1p()

    @property
    def mean(self) -> Tensor:
        return self.probs.to(self._dtype)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return bernoulli(_repeated(_checked_probs(self.probs), sample_shape)).to(self._dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        logits, value = _broadcast(self.logits, value)
        return -F.binary_cross_entropy_with_logits(logits, value, reduction="none").to(self._dtype)

    def entropy(self) -> Tensor:
        return -self.log_prob(self.probs)


class Categorical:
    """Class numbers, from either the `probs` or the `logits` along a last dimension."""

    def __init__(self, probs: Tensor | None = None, logits: Tensor | None = None) -> None:
        given: Tensor = _either("Categorical", probs, logits)
        self._dtype = floating(given.dtype)
        self.probs, self.logits = _categorical_parameters(given, probs is None)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _categorical_draws(self.probs, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.is_floating_point():
            value = require(value == value.floor(), _NO_CLASS, value)
        classes, logits = _broadcast(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, classes[..., :1]).squeeze(-1).to(self._dtype)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits.masked_fill(self.probs == 0, 0)).sum(-1).to(self._dtype)


class Independent:
    """A distribution whose last dimensions are one event, so that scores are summed over them."""

    def __init__(self, base_distribution: Any, reinterpreted_batch_ndims: int) -> None:
        if reinterpreted_batch_ndims < 0:
            raise ValueError("Independent: reinterpreted_batch_ndims is negative")
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    @property
    def mean(self) -> Any:
        return self.base_dist.mean

    def rsample(self, sample_shape: Sequence[int] = ()) -> Any:
        return self.base_dist.rsample(sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Any:
        return self.base_dist.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._summed(self.base_dist.entropy())

    def _summed(self, scores: Tensor) -> Tensor:
        dims = range(-self.reinterpreted_batch_ndims, 0)
        return scores.sum(dims) if dims else scores


def kl_divergence(p: Normal | Independent, q: Normal | Independent) -> Tensor:
    """The divergence of `p` from `q`: two `Normal`s, perhaps both within `Independent`."""
    if isinstance(p, Independent) and isinstance(q, Independent):
        if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
            raise ValueError("kl_divergence: the events differ in their numbers of dimensions")
        return p._summed(kl_divergence(p.base_dist, q.base_dist))
    if not (isinstance(p, Normal) and isinstance(q, Normal)):
        raise TypeError("kl_divergence: takes two Normal distributions; see also F.kl_div")
    return _normal_divergence(p.loc, p.scale, q.loc, q.scale)


@recorded
@in_float32
def _normal_draws(loc: Tensor, scale: Tensor, sample_shape: Sequence[int]) -> Tensor:
    return loc + _checked_scale(scale) * randn_like(_repeated(loc, sample_shape))


@recorded
@in_float32
def _normal_log_prob(loc: Tensor, scale: Tensor, value: Tensor) -> Tensor:
    return -((value - loc) / scale).square() / 2 - _checked_scale(scale).log() - _LOG_ROOT_TAU


@recorded
@in_float32
def _normal_entropy(scale: Tensor) -> Tensor:
    return _checked_scale(scale).log() + (0.5 + _LOG_ROOT_TAU)


@recorded
@in_float32
def _normal_divergence(p_loc: Tensor, p_scale: Tensor, q_loc: Tensor, q_scale: Tensor) -> Tensor:
    ratio = (_checked_scale(p_scale) / _checked_scale(q_scale)).square()
    return (ratio + ((p_loc - q_loc) / q_scale).square() - 1 - ratio.log()) / 2


@recorded
def _categorical_parameters(given: Tensor, is_logits: bool) -> tuple[Tensor, Tensor]:
    given = widened(given)
    if is_logits:
        return given.softmax(-1), given.log_softmax(-1)
    probs = _checked_probs(given / given.sum(-1, keepdim=True))
    return probs, _inside(probs).log()


@recorded
def _categorical_draws(probs: Tensor, sample_shape: Sequence[int]) -> Tensor:
    *batch, classes = probs.shape
    draws = multinomial(probs.reshape(-1, classes), math.prod(sample_shape), True)
    return draws.T.reshape((*sample_shape, *batch))


def _checked_scale(scale: Tensor) -> Tensor:
    return require(~(scale < 0), _NEGATIVE_SCALE, scale)  # a NaN shows in the result


@recorded
def _checked_probs(probs: Tensor) -> Tensor:
    return require((probs >= 0) & (probs <= 1), _NO_PROBABILITY, probs)


def _broadcast(*values: Tensor | float) -> list[Tensor]:
    """Tensors of one shape. Numbers take the dtype and device of the first that holds floats."""
    floats = (x for x in values if isinstance(x, Tensor) and x.is_floating_point())
    model = next(floats, as_tensor(0.0))
    tensors = [x if isinstance(x, Tensor) else model.new_tensor(x) for x in values]
    shape: Any = broadcast_shape("a distribution", [x.shape for x in tensors])
    return [x.expand(shape) for x in tensors]


def _repeated(parameter: Tensor, sample_shape: Sequence[int]) -> Tensor:
    return parameter.expand((*sample_shape, *parameter.shape))


def _either(name: str, probs: Any, logits: Any) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError(f"{name}: give either probs or logits")
    return logits if probs is None else probs


@recorded
def _inside(probs: Tensor) -> Tensor:
    """Held off 0 and 1, so that logarithms are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)
