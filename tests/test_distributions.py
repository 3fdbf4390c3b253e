"""`sampan.distributions`, against PyTorch's."""

import numpy as np
import pytest
from helpers import assert_close
from twins import differentiated

import sampan as sp
from sampan.distributions import Bernoulli, Categorical, Normal, kl_divergence


def scores(t, x, y):
    d = t.distributions
    normal, classes = d.Normal(x, y[0].exp()), t.tensor([[3, 0, 1], [2, 2, 2]])
    cases = [
        (normal, y),
        (d.Bernoulli(logits=x), (y > 0).double()),
        (d.Bernoulli(x[0].sigmoid()), (y > 0).double()),
        (d.Categorical(logits=x), classes),
        (d.Categorical(x.exp()), classes[0]),
        (events := d.Independent(normal, 1), y),
    ]
    found = [score for each, value in cases for score in (each.log_prob(value), each.entropy())]
    prior = d.Normal(y, 2)
    return [
        *found,
        d.kl_divergence(normal, prior),
        d.kl_divergence(events, d.Independent(prior, 1)),
    ]


@pytest.mark.on_numpy
def test_scores_and_their_gradients(mode, torch):
    arrays = list(np.random.default_rng(0).normal(size=(2, 3, 4)))
    expected = differentiated(torch, lambda *xs: scores(torch, *xs), arrays)
    assert_close(differentiated(sp, lambda *xs: scores(sp, *xs), arrays, mode=mode), expected)


@pytest.mark.parametrize("dtype", [sp.float16, sp.bfloat16], ids=repr)
@pytest.mark.parametrize(
    ("score", "values"),
    [
        (lambda x, y: Normal(x, 1).log_prob(y), [[0.0], [300.0]]),
        (lambda x, y: Normal(x, y).log_prob(-x), [[6e4], [2e4]]),
        (lambda x, y: Normal(x, y).entropy() + 0 * x, [[0.0], [0.242]]),
        (lambda x, y: kl_divergence(Normal(x, x), Normal(y, y)), [[1e-4, 300], [2.0, 1]]),
        (lambda x, y: Bernoulli(x).log_prob(y), [[1e-4, 1e-4], [1.0, 0]]),
        (lambda x: Bernoulli(logits=x).entropy(), [[-6.0, 6]]),
        (lambda x: Categorical(x).log_prob(sp.tensor([0, 2])), [[6e4, 6e4, 1]]),
        (lambda x: Categorical(logits=x).entropy(), [np.arange(100_000) % 2 * 0.5]),
    ],
)
def test_16_bit_scores_and_gradients_are_those_of_float64_rounded(score, values, dtype):
    def run(wide):
        inputs = [sp.tensor(x, dtype=dtype).to(wide).requires_grad_() for x in values]
        result = score(*inputs)
        assert result.dtype is wide
        return [y.to(dtype).float() for y in (result, *sp.autograd.grad(result.sum(), inputs))]

    eps = sp.finfo(dtype).eps
    assert_close(run(dtype), run(sp.float64), eps, scale=2.0**-24 / eps)


@pytest.mark.on_numpy
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: Normal(0, x).rsample(), "a scale is negative"),
        (lambda x: kl_divergence(Normal(0, x), Normal(0, 1)), "a scale is negative"),
        (lambda x: Bernoulli(x).sample(), "as logits="),
        (lambda x: Bernoulli(x).log_prob(sp.ones(2)), "as logits="),
        (lambda x: Categorical(x).entropy(), "as logits="),
        (lambda x: Categorical(logits=x).log_prob(x.abs()), "whole class numbers"),
    ],
)
def test_what_is_no_parameter_or_no_class_is_refused(mistake, message, mode):
    with pytest.raises(ValueError, match=message):
        mode(mistake)(sp.tensor([-0.5, 1.0]))


def test_an_event_of_no_dimensions_sums_nothing():
    assert sp.distributions.Independent(Normal(sp.zeros(3), 1), 0).entropy().shape == (3,)


def test_samples_have_their_means():
    probs = sp.tensor([[0.1, 0.9], [0.7, 0.3]], requires_grad=True)
    cases = [
        (Normal(probs, 0.5), probs),
        (Bernoulli(probs), probs),
        (Categorical(probs), probs[:, 1]),
    ]
    for distribution, mean in cases:
        samples = distribution.sample((50, 50))
        assert not samples.requires_grad
        assert_close(samples.float().mean((0, 1)), mean, 0.04, scale=1)  # four deviations
    assert Normal(sp.tensor(0), 0.5).scale.item() == 0.5
    noise = Normal(0, probs).rsample()
    assert_close(sp.autograd.grad(noise.sum(), probs), noise / probs)
    with pytest.raises(ValueError, match="either probs or logits"):
        Categorical()
