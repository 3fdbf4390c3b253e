"""Initializers draw from PyTorch's distributions."""

import contextlib
import inspect

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn
from sampan.nn.parameter import uninitialized


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("constant_", [0.3]),
        ("zeros_", []),
        ("ones_", []),
        ("uniform_", [-1, 3]),
        ("normal_", [1, 2]),
        ("xavier_uniform_", [2]),
        ("xavier_normal_", []),
        ("kaiming_uniform_", [0.5]),
        ("kaiming_normal_", [0, "fan_out", "tanh"]),
        ("orthogonal_", [2]),
    ],
)
def test_quantiles_match_pytorchs(name, arguments, torch):
    torch.manual_seed(0)
    weight = nn.Parameter(sp.full((100, 200, 3, 3), 9.0))
    assert getattr(nn.init, name)(weight, *arguments) is weight
    peer = getattr(torch.nn.init, name)(torch.empty(weight.shape), *arguments)
    ours, expected = (np.quantile(x.numpy(), [0.02, 0.3, 0.7, 0.98]) for x in (weight, peer))
    assert_close(ours, expected, 0.01)  # about four standard errors of 180,000 draws


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2)])
def test_orthogonal_weights_scale_every_direction_by_the_gain(shape):
    matrix = nn.init.orthogonal_(sp.zeros(shape), 2).flatten(1).numpy()
    assert np.linalg.svdvals(matrix) == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize("name", ["conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"])
def test_gains_are_pytorchs(name, torch):
    assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


def test_layers_that_are_about_to_be_loaded_draw_no_weights():
    with uninitialized():
        layers = [nn.Embedding(3, 2), nn.Conv1d(1, 1, 1), nn.GRU(1, 1), nn.MultiheadAttention(2, 1)]
    assert not any(x.any() for x in nn.ModuleList(layers).parameters())


def test_a_table_that_draws_nothing_leaves_later_draws_as_they_were():
    draws = []
    for scope in (contextlib.nullcontext, uninitialized):
        sp.manual_seed(0)
        with scope():
            nn.Embedding(3, 2)
        draws.append(sp.rand(3))
    assert_close(*draws)


def test_each_initializer_draws_only_from_the_generator_that_it_is_given():
    before = sp.get_rng_state()
    for name in nn.init.__all__:
        fill = getattr(nn.init, name)
        if "generator" in inspect.signature(fill).parameters:
            share = [0.5] if name == "sparse_" else []
            first, second = (
                fill(sp.zeros(9, 9), *share, generator=sp.Generator()) for _ in range(2)
            )
            assert first.any()
            assert sp.equal(first, second)
    assert sp.equal(sp.get_rng_state(), before)
