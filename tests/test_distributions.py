"""`sampan.distributions`, against PyTorch's."""

import numpy as np
import pytest
from helpers import assert_close
from twins import differentiated

import sampan as sp
from sampan.distributions import Bernoulli, Categorical, Normal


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
