"""Kullback-Leibler divergences, for the pairs of distributions that have a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from sampan.core.tensor import Tensor
from sampan.distributions import multivariate_normal
from sampan.distributions.composed import Independent, TransformedDistribution
from sampan.distributions.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    OneHotCategorical,
    Poisson,
)
from sampan.distributions.distribution import Distribution, if_valid, required
from sampan.distributions.gamma import Beta, Dirichlet, Gamma, log_beta, mean_log
from sampan.distributions.location_scale import (
    EULER,
    Cauchy,
    Exponential,
    Gumbel,
    Laplace,
    Normal,
    Uniform,
    normal_divergence,
)
from sampan.distributions.multivariate_normal import MultivariateNormal
from sampan.distributions.transforms import is_same_function
from sampan.distributions.utils import sum_rightmost
from sampan.nn import functional as F

Formula: TypeAlias = Callable[[Any, Any], Tensor]

_formulas: dict[tuple[type, type], Formula] = {}


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The divergence of `p` from `q`, by the formula for their nearest classes."""
    pairs = ((a, b) for a in type(p).__mro__ for b in type(q).__mro__)
    if formula := next(filter(None, map(_formulas.get, pairs)), None):
        return formula(p, q)
    raise NotImplementedError(
        f"kl_divergence: there is no formula for {type(p).__name__} and {type(q).__name__}; "
        "add one with register_kl, or estimate it from the log_prob of draws"
    )


def register_kl(type_p: type, type_q: type) -> Callable[[Formula], Formula]:
    """A decorator that makes a function of `p` and `q` the formula for these two classes."""

    def register(formula: Formula) -> Formula:
        _formulas[type_p, type_q] = formula
        return formula

    return register


def _checked_formula(type_p: type, type_q: type | None = None) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _formulas[type_p, type_q or type_p] = lambda p, q: if_valid(p, if_valid(q, formula(p, q)))
        return formula

    return register


register_kl(Normal, Normal)(lambda p, q: normal_divergence(p.loc, p.scale, q.loc, q.scale))
register_kl(MultivariateNormal, MultivariateNormal)(multivariate_normal.divergence)


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise ValueError("kl_divergence: the events differ in their numbers of dimensions")
    return sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.event_shape != q.event_shape or not is_same_function(p.transforms, q.transforms):
        raise NotImplementedError("kl_divergence: the two must have the same transforms and events")
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _classes(p: Categorical, q: Categorical) -> Tensor:
    return _term(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _two_outcomes(p: Bernoulli | Binomial, q: Bernoulli | Binomial) -> Tensor:
    ones = _term(p.probs, q.probs, F.logsigmoid(p.logits) - F.logsigmoid(q.logits))
    return ones + _term(1 - p.probs, 1 - q.probs, F.logsigmoid(-p.logits) - F.logsigmoid(-q.logits))


def _term(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """An outcome's part: none if `p` rules it out, and otherwise infinite if `q` does."""
    finite = p * log_ratio.masked_fill((p == 0) | (q == 0), 0)
    return finite.masked_fill((p != 0) & (q == 0), math.inf)


@_checked_formula(Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    result = (p.total_count * _two_outcomes(p, q)).masked_fill(
        p.total_count > q.total_count, math.inf
    )
    message = "kl_divergence: there is no formula for a Binomial of fewer trials than the other"
    return required(p.total_count >= q.total_count, message, result)


@_checked_formula(Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return p.rate * (p.rate.log() - q.rate.log() - 1) + q.rate


@_checked_formula(Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return log_beta(b) - log_beta(a) + ((a - b) * mean_log(a)).sum(-1)


@_checked_formula(Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


@_checked_formula(Gamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() + b.lgamma() - a.lgamma() - b * ratio.log() + a * (ratio - 1)


@_checked_formula(Exponential)
def _exponential(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - ratio.log() - 1


@_checked_formula(Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    gap, ratio = (p.loc - q.loc).abs(), p.scale / q.scale
    return gap / q.scale + ratio * (-gap / p.scale).exp() - ratio.log() - 1


@_checked_formula(Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale + q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log()


@_checked_formula(Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    gap, ratio = (p.loc - q.loc) / q.scale, p.scale / q.scale
    return gap + ((1 + ratio).lgamma() - gap).exp() + EULER * (ratio - 1) - ratio.log() - 1


@_checked_formula(Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return (q.entropy() - p.entropy()).masked_fill((p.low < q.low) | (p.high > q.high), math.inf)


@register_kl(Beta, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Laplace, Normal)
@register_kl(Uniform, Normal)
def _from_normal(p: Distribution, q: Normal) -> Tensor:
    """A normal log density is quadratic, so its mean under `p` needs only two moments."""
    return p.variance / q.variance / 2 - q.log_prob(p.mean) - p.entropy()


@_checked_formula(Normal, Laplace)
def _normal_from_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / p.scale / math.sqrt(2)
    distance = p.scale * math.sqrt(2) * ((-z.square()).exp() / math.sqrt(math.pi) + z * z.erf())
    return distance / q.scale + (2 * q.scale).log() - p.entropy()
