"""The gamma distribution, and those that are drawn by means of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sampan.core.functions import stack, where
from sampan.core.operations import finfo, floating
from sampan.core.random import rand_like, randn_like
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.core.tensor.recording import recorded
from sampan.distributions import constraints
from sampan.distributions.distribution import Distribution, checked
from sampan.distributions.utils import broadcast_all, repeated

_TRIES = 8  # of a draw. One succeeds 19 times in 20, so all fail less than once in 10^10.
_SPACING, _FIRST, _LAST = 0.25, -3.0, 12.0  # of the nodes of the integral in `log_gamma_slope`


class Gamma(Distribution):
    """The wait for `concentration` events that come at `rate`."""

    arg_constraints = dict.fromkeys(["concentration", "rate"], constraints.positive)
    support = constraints.nonnegative
    has_rsample = True

    def __init__(
        self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    @checked
    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = _log_gamma_draws(repeated(self.concentration, sample_shape)).exp() / self.rate
        dtype = floating(self.concentration.dtype)
        return draws.to(dtype).clamp(min=finfo(dtype).tiny)

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        a, rate = self.concentration, self.rate
        return a * rate.log() + (a - 1).xlogy(value) - rate * value - a.lgamma()

    @checked
    def entropy(self) -> Tensor:
        a = self.concentration
        return a - self.rate.log() + a.lgamma() + (1 - a) * a.digamma()


class Dirichlet(Distribution):
    """Shares along a last dimension, which add up to 1."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ValueError("Dirichlet: concentration needs a dimension, for the shares")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        """Where all concentrations are below 1, each corner is one; this gives the first."""
        excess = (self.concentration - 1).clamp(min=0)
        corner = arange(self.event_shape[0], device=excess.device) == 0
        excess = where((self.concentration < 1).all(-1, keepdim=True), corner.to(excess), excess)
        return excess / excess.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    @checked
    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shares = _log_gamma_draws(repeated(self.concentration, sample_shape)).softmax(-1)
        limits = finfo(dtype := floating(self.concentration.dtype))
        return shares.to(dtype).clamp(limits.tiny, 1 - limits.eps / 2)

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(value).sum(-1) - log_beta(self.concentration)

    @checked
    def entropy(self) -> Tensor:
        a = self.concentration
        return log_beta(a) - ((a - 1) * mean_log(a)).sum(-1)


class Beta(Distribution):
    """The first of two shares. `concentration1` draws it towards 1, and `concentration0` to 0."""

    arg_constraints = dict.fromkeys(["concentration1", "concentration0"], constraints.positive)
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        concentration1: Tensor | float,
        concentration0: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, validate_args=validate_args)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(stack([self.concentration1, self.concentration0], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    @checked
    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(stack([value, 1 - value], -1))

    @checked
    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class StudentT(Distribution):
    """With `df` degrees of freedom."""

    arg_constraints = {
        "df": constraints.positive,
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    support = constraints.real
    has_rsample = True

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.df, self.loc, self.scale = broadcast_all(df, loc, scale)
        super().__init__(self.df.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        df = self.df.masked_fill(self.df <= 2, 3)  # which keeps the gradient finite
        finite = self.scale.square() * df / (df - 2)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    @checked
    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        precision = Gamma(self.df / 2, self.df / 2, validate_args=False).rsample(sample_shape)
        return self.loc + self.scale * randn_like(precision) * precision.rsqrt()

    @checked
    def log_prob(self, value: Tensor) -> Tensor:
        distance = ((value - self.loc) / self.scale).square() / self.df
        return -(self.df + 1) / 2 * distance.log1p() - self._log_normalizer()

    @checked
    def entropy(self) -> Tensor:
        half = self.df / 2
        return (half + 0.5) * ((half + 0.5).digamma() - half.digamma()) + self._log_normalizer()

    def _log_normalizer(self) -> Tensor:
        half = self.df / 2
        width = self.scale.log() + (math.pi * self.df).log() / 2
        return width + half.lgamma() - (half + 0.5).lgamma()


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of a Dirichlet distribution's normalizer."""
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


def mean_log(concentration: Tensor) -> Tensor:
    """The expected logarithm of each of its shares."""
    return concentration.digamma() - concentration.sum(-1, keepdim=True).digamma()


@recorded
def _log_gamma_draws(concentration: Tensor) -> Tensor:
    """Their logarithms, in float64, since the draws of a small concentration underflow.

    Marsaglia and Tsang (2000) draw for a + 1, and a uniform draw to the power 1 / a brings that
    down to a. A graph cannot try until it succeeds, so it makes all its tries at once.
    """
    wide = concentration.double()
    a = wide.detach()
    d = a + 2 / 3
    normal = randn_like(repeated(a, [_TRIES]))  # (tries, ...)
    cube = (1 + normal / (9 * d).sqrt()) ** 3
    is_good = rand_like(normal).log() < normal.square() / 2 + d * (1 - cube + cube.log())
    chosen = a.new_ones(())
    for number in range(_TRIES):
        chosen = where(is_good[number], cube[number], chosen)
    logs = (d * chosen).log() + (-rand_like(a)).log1p() / a
    return logs + (wide - a) * log_gamma_slope(a, logs) if wide.requires_grad else logs


def log_gamma_slope(a: Tensor, logs: Tensor) -> Tensor:
    """The derivative of a draw's logarithm by the concentration, at the same quantile.

    With z the draw, it is the integral of (log z + u - digamma(a)) exp(a u - z (e^u - 1)) from
    u = 0 to either infinity. On the side that leads away from the bulk this decays, and the
    trapezoid rule in x, where u is proportional to exp(x - exp(-x)), converges fast.
    """
    a, logs = a.unsqueeze(-1), logs.unsqueeze(-1)  # (..., nodes)
    z = logs.exp()
    x = arange(_FIRST, _LAST, _SPACING, dtype=a.dtype, device=a.device)
    u = where(z > a + 1, 1.0, -1.0) / (1 + z.sqrt() + (a - z).abs()) * (x - (-x).exp()).exp()
    integrand = (logs + u - a.digamma()) * (a * u - z * u.expm1()).exp()
    return (integrand * u * (1 + (-x).exp())).sum(-1) * _SPACING
