"""Layers that join and cut, against the same operations in PyTorch."""

import numpy as np
import pytest
from helpers import assert_close
from twins import differentiated

import sampan as sp
from sampan import nn

ARRAYS = list(np.random.default_rng(0).standard_normal((3, 2, 7, 5), np.float32))


def test_values_and_gradients_match_pytorch(mode, torch):
    def ours(x, y, z):
        return [
            *(nn.Add()(x), nn.Add()(x, y, z, x)),
            *(nn.Concat()(x, y), nn.Concat(-1)(x, y, z)),
            *(nn.Slice(2, 5)(x), nn.Slice(-4, step=2, dim=-1)(y), nn.Slice(stop=99, dim=0)(z)),
            *nn.Split(3)(x),
            *nn.Split([1, 4], dim=2)(y),
        ]

    def peer(x, y, z):
        return [
            *(x, x + y + z + x),
            *(torch.cat([x, y], 1), torch.cat([x, y, z], -1)),
            *(x[:, 2:5], y[..., -4::2], z[:99]),
            *x.split(3, 1),
            *y.split([1, 4], 2),
        ]

    assert_close(differentiated(sp, ours, ARRAYS, mode=mode), differentiated(torch, peer, ARRAYS))


def test_add_does_not_broadcast():
    with pytest.raises(ValueError, match=r"shapes \(2, 3\) and \(2, 1\) differ"):
        nn.Add()(sp.ones(2, 3), sp.ones(2, 1))


def test_slice_refuses_a_bad_step_or_dimension():
    with pytest.raises(ValueError, match="step must be positive"):
        nn.Slice(step=0)
    with pytest.raises(IndexError, match="Slice"):
        nn.Slice(dim=2)(sp.ones(2, 3))
