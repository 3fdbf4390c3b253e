"""The probability distributions that autoencoders and samplers use, as in PyTorch.

Their parameters are not validated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sampan.core.creation import as_tensor, bernoulli, randn_like
from sampan.core.finfo import finfo
from sampan.core.promotion import broadcast_shape
from sampan.core.sampling import multinomial
from sampan.core.tensor import Tensor
from sampan.nn import functional as F

__all__ = ["Bernoulli", "Categorical", "Independent", "Normal", "kl_divergence"]

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal:
    """Independent normal variables, with means `loc` and standard deviations `scale`."""

    def __init__(self, loc: Tensor | float, scale: Tensor | float) -> None:
        self.loc, self.scale = self.mean, self.stddev = _broadcast(loc, scale)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws through which gradients reach `loc` and `scale`."""
        return self.loc + self.scale * randn_like(_repeated(self.loc, sample_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return -((value - self.loc) / self.scale).square() / 2 - self.scale.log() - _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)


class Bernoulli:
    """Independent ones and zeros, from either the `probs` or the `logits` of a one."""

    def __init__(
        self, probs: Tensor | float | None = None, logits: Tensor | float | None = None
    ) -> None:
        [given] = _broadcast(_either("Bernoulli", probs, logits))
        self.probs = self.mean = given.sigmoid() if probs is None else given
        self.logits = given if probs is None else _inside(given).log() - (-_inside(given)).log1p()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return bernoulli(_repeated(self.probs, sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        logits, value = _broadcast(self.logits, value)
        return -F.binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return -self.log_prob(self.probs)


class Categorical:
    """Class numbers, from either the `probs` or the `logits` along a last dimension."""

    def __init__(self, probs: Tensor | None = None, logits: Tensor | None = None) -> None:
        given: Tensor = _either("Categorical", probs, logits)
        self.probs = given.softmax(-1) if probs is None else given / given.sum(-1, keepdim=True)
        self.logits = given.log_softmax(-1) if probs is None else _inside(self.probs).log()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        *batch, classes = self.probs.shape
        draws = multinomial(self.probs.reshape(-1, classes), math.prod(sample_shape), True)
        return draws.T.reshape((*sample_shape, *batch))

    def log_prob(self, value: Tensor) -> Tensor:
        classes, logits = _broadcast(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, classes[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits.masked_fill(self.probs == 0, 0)).sum(-1)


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
        return scores.sum(range(-self.reinterpreted_batch_ndims, 0))


def kl_divergence(p: Normal | Independent, q: Normal | Independent) -> Tensor:
    """The divergence of `p` from `q`: two `Normal`s, perhaps both within `Independent`."""
    if isinstance(p, Independent) and isinstance(q, Independent):
        if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
            raise ValueError("kl_divergence: the events differ in their numbers of dimensions")
        return p._summed(kl_divergence(p.base_dist, q.base_dist))
    if not (isinstance(p, Normal) and isinstance(q, Normal)):
        raise TypeError("kl_divergence: takes two Normal distributions; see also F.kl_div")
    ratio = (p.scale / q.scale).square()
    return (ratio + ((p.loc - q.loc) / q.scale).square() - 1 - ratio.log()) / 2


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


def _inside(probs: Tensor) -> Tensor:
    """Held off 0 and 1, so that logarithms are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)
