"""Distributions of real numbers that are a standard one, shifted and stretched."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sampan.core.functions import require, where
from sampan.core.operations import finfo
from sampan.core.random import rand_like, randn_like
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import full_like, zeros_like
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded
from sampan.distributions import constraints
from sampan.distributions.distribution import Distribution, checked
from sampan.distributions.utils import broadcast_all, repeated
from sampan.ir.primitives.elementwise import Failure

LOG_ROOT_TAU = math.log(math.tau) / 2
EULER = 0.5772156649015329
_NEGATIVE_SCALE = Failure(ValueError, "Normal: a scale is negative; it is a standard deviation")


class _LocationScale(Distribution):
    """A subclass describes the standard distribution, whose `loc` is 0 and `scale` 1."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True

    _MEAN: float
    _VARIANCE: float
    _ENTROPY: float

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + self._MEAN * self.scale if self._MEAN else self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._VARIANCE * self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(repeated(self.loc, sample_shape)))

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        return self._standard_log_prob((value - self.loc) / self.scale) - self.scale.log()

    @checked
    def cdf(self, value: Tensor) -> Tensor:
        return self._standard_cdf((value - self.loc) / self.scale)

    @checked
    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._standard_icdf(value)

    @checked
    def entropy(self) -> Tensor:
        return self.scale.log() + self._ENTROPY

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _standard_cdf(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _standard_icdf(self, p: Tensor) -> Tensor:
        raise NotImplementedError


class Normal(_LocationScale):
    """Independent normal variables, with means `loc` and standard deviations `scale`."""

    _MEAN, _VARIANCE = 0, 1

    @property
    def stddev(self) -> Tensor:
        return self.scale

    # A policy calls these at each step of an episode, so each is one recorded call.

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _normal_draws(self.loc, self.scale, sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _normal_draws(self.loc, self.scale, sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return _normal_log_prob(self.loc, self.scale, value)

    def entropy(self) -> Tensor:
        return _normal_entropy(self.scale)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return (1 + (z / math.sqrt(2)).erf()) / 2

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return (2 * p - 1).erfinv() * math.sqrt(2)


class Laplace(_LocationScale):
    """Its density falls exponentially on both sides of `loc`."""

    _MEAN, _VARIANCE, _ENTROPY = 0, 2, 1 + math.log(2)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return (1 - z.sign() * (-z.abs()).expm1()) / 2

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return (0.5 - p).sign() * (-(2 * p - 1).abs()).log1p()


class Cauchy(_LocationScale):
    """Its tails are so heavy that it has no mean."""

    _MEAN, _VARIANCE, _ENTROPY = math.nan, math.inf, math.log(4 * math.pi)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z.square().log1p() - math.log(math.pi)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return z.atan() / math.pi + 0.5

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return (math.pi * (p - 0.5)).tan()


class Gumbel(_LocationScale):
    """The distribution of the largest of many draws."""

    _MEAN, _VARIANCE, _ENTROPY = EULER, math.pi**2 / 6, 1 + EULER

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return -(-p.log()).log()


class Uniform(Distribution):
    """From `low` up to, but without, `high`."""

    has_rsample = True

    def __init__(
        self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.less_than(self.high), "high": constraints.real}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return full_like(self.low, math.nan)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(rand_like(repeated(self.low, sample_shape)))

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = (value >= self.low) & (value < self.high)
        return where(is_inside, 0.0, -math.inf).to(self.low.dtype) - (self.high - self.low).log()

    @checked
    def cdf(self, value: Tensor) -> Tensor:
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    @checked
    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    @checked
    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(Distribution):
    """The waits between events that come at `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        [self.rate] = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return 1 / self.rate.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(repeated(self.rate, sample_shape)))

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * value

    @checked
    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * value).expm1()

    @checked
    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    @checked
    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


@recorded
def open_uniform(like: Tensor) -> Tensor:
    """Draws that are never 0, where an inverse CDF may be infinite."""
    return rand_like(like).clamp(min=finfo(like.dtype).eps / 2)


@recorded
@in_float32
def _normal_draws(loc: Tensor, scale: Tensor, sample_shape: Sequence[int]) -> Tensor:
    return loc + _checked_scale(scale) * randn_like(repeated(loc, sample_shape))


@recorded
@in_float32
def _normal_log_prob(loc: Tensor, scale: Tensor, value: Tensor) -> Tensor:
    return -((value - loc) / scale).square() / 2 - _checked_scale(scale).log() - LOG_ROOT_TAU


@recorded
@in_float32
def _normal_entropy(scale: Tensor) -> Tensor:
    return _checked_scale(scale).log() + (0.5 + LOG_ROOT_TAU)


@recorded
@in_float32
def normal_divergence(p_loc: Tensor, p_scale: Tensor, q_loc: Tensor, q_scale: Tensor) -> Tensor:
    ratio = (_checked_scale(p_scale) / _checked_scale(q_scale)).square()
    return (ratio + ((p_loc - q_loc) / q_scale).square() - 1 - ratio.log()) / 2


def _checked_scale(scale: Tensor) -> Tensor:
    return require(~(scale < 0), _NEGATIVE_SCALE, scale)  # a NaN shows in the result
