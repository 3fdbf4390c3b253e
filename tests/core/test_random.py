"""Random draws: their bits, their distributions, and how they repeat."""

import math

import numpy as np
import pytest
from helpers import assert_close, assert_same, in_threads

import sampan as sp
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.primitives.elementwise import RANDOM_BITS
from sampan.nn import functional as F

COUNT = 100_003


def bits(seed, draw, position):
    return wrap(RANDOM_BITS(node_of(seed), node_of(draw), node_of(position)))


def threefry(mode, key, counter):
    """The first word of Threefry-2x32, for arrays of uint32 words."""
    seed = (key[1].astype(np.uint64) << 32 | key[0]).view(np.int64)
    operands = seed, counter[1].astype(np.int64), counter[0].view(np.int32)
    return mode(bits)(*map(sp.tensor, operands)).numpy().view(np.uint32)


def test_threefry_gives_the_known_answers_of_random123(mode):
    key = np.array([[0, 0xFFFFFFFF, 0x13198A2E], [0, 0xFFFFFFFF, 0x03707344]], np.uint32)
    counter = np.array([[0, 0xFFFFFFFF, 0x243F6A88], [0, 0xFFFFFFFF, 0x85A308D3]], np.uint32)
    assert threefry(mode, key, counter).tolist() == [0x6B200159, 0x1CB996FC, 0xC4923A9C]


def test_threefry_matches_jax(mode):
    peer = pytest.importorskip("jax.extend.random", reason="JAX is the oracle")
    key, counter = np.random.default_rng(0).integers(0, 2**32, (2, 2, 40_001), np.uint32)
    assert_same(threefry(mode, key, counter), peer.threefry2x32_p.bind(*key, *counter)[0])


def all_kinds(count):
    """Draws, each with the mean and the variance of its distribution."""
    return [
        (sp.rand(count), 1 / 2, 1 / 12),
        (sp.rand(count, dtype=sp.float64), 1 / 2, 1 / 12),
        (sp.randn(count), 0, 1),
        (sp.randn(count, dtype=sp.float64), 0, 1),
        (sp.zeros(count).uniform_(-3, 1), -1, 16 / 12),
        (sp.zeros(count).normal_(2, 3), 2, 9),
        (sp.bernoulli(sp.full((count,), 0.3)), 0.3, 0.21),
        (sp.zeros(count).bernoulli_(0.9), 0.9, 0.09),
        (sp.randint(-2, 5, (count,)), 1, 4),
    ]


def test_moments_lie_within_four_standard_errors(mode):
    draws = mode(all_kinds)(COUNT)
    for sample, mean, variance in draws:
        standard = (sample.numpy().astype(np.float64) - mean) / math.sqrt(variance)
        for statistic in (standard, standard**2 - 1, standard[1:] * standard[:-1]):
            assert abs(statistic.mean()) < 4 * statistic.std() / math.sqrt(COUNT)
    correlations = np.corrcoef([sample.numpy() for sample, _, _ in draws]) - np.eye(len(draws))
    assert np.abs(correlations).max() < 4 / math.sqrt(COUNT)


def test_uniform_and_normal_draws_follow_their_distribution_functions():
    quantiles = (np.arange(COUNT) + 0.5) / COUNT
    for uniform in (sp.rand(COUNT), (1 + (sp.randn(COUNT) / math.sqrt(2)).erf()) / 2):
        distance = np.abs(np.sort(uniform.numpy()) - quantiles).max()
        assert distance < 1.95 / math.sqrt(COUNT)  # Kolmogorov's test, at one in a thousand


def test_draws_stay_in_their_ranges():
    assert set(sp.randint(-2, 3, (500,)).tolist()) == {-2, -1, 0, 1, 2}
    assert sp.bernoulli(sp.tensor([0.0, 1.0]).repeat(500)).tolist() == [0, 1] * 500
    uniform = sp.rand(COUNT)
    assert 0 <= uniform.min() <= uniform.max() < 1


def test_compiled_draws_are_the_eager_ones():
    def run(function):
        sp.manual_seed(-(2**40) - 3)
        return [sample for sample, _, _ in function(COUNT)], sp.get_rng_state()

    assert_close(run(sp.compile(all_kinds)), run(all_kinds))


def test_dropout_masks_differ_between_calls_and_repeat_from_the_seed(mode, device):
    dropout = mode(F.dropout)

    def masks(seed):
        sp.manual_seed(seed)
        return [tuple(dropout(sp.ones(64, device=device)).tolist()) for _ in range(4)]

    assert len({*masks(1), *masks(2)}) == 8
    assert masks(1) == masks(1)


def test_a_saved_state_resumes_the_draws(mode):
    draw = mode(lambda: sp.rand(5))
    draw()
    state, expected = sp.get_rng_state(), draw()
    sp.manual_seed(9)
    sp.set_rng_state(state)
    assert_same(draw(), expected)


@pytest.mark.on_numpy
def test_threads_never_get_the_same_draw(mode):
    def draw():
        return sp.rand(4)

    draws = in_threads([draw, draw, mode(draw), mode(draw)], repeats=100)
    assert len({tuple(x.tolist()) for x in draws}) == sp.get_rng_state()[1] == 400


def test_draws_do_not_repeat_after_four_billion():
    first = sp.rand(5).tolist()
    sp.set_rng_state(sp.tensor([0, 2**32]))
    assert sp.rand(5).tolist() != first
