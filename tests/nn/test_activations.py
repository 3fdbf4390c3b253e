"""Activations, reshaping, padding and channel dropout."""

import numpy as np
import pytest
from helpers import assert_close, assert_same
from twins import differentiated, twins

import sampan as sp
from sampan import nn
from sampan.nn import functional as F

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)


def activations(nn):
    plain = "ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Softplus Softsign Hardtanh Sigmoid Tanh"
    tuned = [nn.LeakyReLU(0.3), nn.PReLU(3), nn.ELU(0.5), nn.GELU("tanh"), nn.Softplus(2, 5)]
    tuned += [nn.Hardtanh(-2, 6), nn.Softmax(1), nn.LogSoftmax(-1)]
    return nn.ModuleList(getattr(nn, name)() for name in plain.split()).extend(tuned)


@pytest.mark.parametrize("values", [IMAGES * 3, [-100, 100, 0, -1, 1, 6, -2]], ids=["any", "edges"])
def test_activations_match_pytorch_and_stay_finite(values, mode, torch):
    ours, peer = twins(torch, activations)
    arrays = [np.resize(np.float32(values), (2, 3, 19))] * len(ours)

    def each(layers):
        return lambda *inputs: [layer(x) for layer, x in zip(layers, inputs, strict=True)]

    outcome = differentiated(sp, each(ours), arrays, ours.parameters(), mode)
    assert all(np.isfinite(array).all() for array in outcome)
    assert_close(outcome, differentiated(torch, each(peer), arrays, peer.parameters()))


def test_reshaping_padding_and_one_hot_match_pytorch(mode, torch):
    def rearranged(nn):
        pad = nn.functional.pad
        return lambda x, labels: [
            *(layer(x) for layer in [nn.Identity(), nn.Flatten(), nn.Unflatten(-2, (2, -1))]),
            pad(x, (1, 2)),
            pad(x, (-1, 2, 0, -2, 1, 0), value=7.0),
            *(pad(x, (2, 1, 0, 3), kind) for kind in ("reflect", "replicate", "circular")),
            nn.functional.one_hot(labels, 4),
        ]

    arrays = [IMAGES, np.array([[2, 0], [1, 2]])]
    assert_close(
        differentiated(sp, rearranged(nn), arrays, mode=mode),
        differentiated(torch, rearranged(torch.nn), arrays),
    )
    assert F.one_hot(sp.tensor([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_dropout2d_drops_whole_channels(mode):
    layer, x = nn.Dropout2d(0.75), sp.ones(50, 40, 2, 3)
    y = mode(layer)(x)
    assert_same(y.amin((2, 3)), y.amax((2, 3)))
    assert set(y.flatten().tolist()) == {0, 4}
    assert (y == 0).float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert_same(mode(layer.eval())(x), x)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: nn.Tanh(inplace=True), TypeError, "inplace"),
        (lambda x: nn.PReLU(2)(x), ValueError, r"prelu: weight \(2,\).*\(2, 3\)"),
        (lambda x: F.pad(x, (1,)), ValueError, "must hold pairs"),
        (lambda x: F.pad(x, (-2, -2)), ValueError, "crops more than the 3"),
        (lambda x: F.pad(x, (3, 0), "reflect"), ValueError, "needs 4 elements"),
        (lambda x: F.one_hot(x.long(), 1), IndexError, "class 1 is out of range"),
        (lambda x: sp.compile(F.one_hot, static=True)(x.long()), sp.TraceError, "give num_classes"),
        (F.dropout2d, ValueError, "batch, channels, height, width"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(sp.ones(2, 3))
