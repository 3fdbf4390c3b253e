"""The layers that stand in for tensor operations, frozen batch norm, and shared weights."""

import json

import numpy as np
import pytest
from helpers import assert_close, assert_is_gradient, assert_same, weighted_total
from twins import differentiated

import sampan as sp
from sampan import nn

X, Y = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
CENTRED = X - X.mean((1, 2), keepdims=True)
CASES = [
    (nn.Elementwise("abs", 2, 1, 1.5), [X], abs(2 * X + 1) ** 1.5),
    (nn.Elementwise("step", shift=-0.5), [X], (X > 0.5) * 1.0),
    (nn.Combine("max"), [X, Y], np.maximum(X, Y)),
    (nn.Combine("product", dim=1), [X, Y[0, :, 0]], X * Y[0, :, :1]),
    (nn.Reduce("max", (0, 2)), [X], X.max((0, 2))),
    (nn.Standardize((1, 2), eps=0.1), [X], CENTRED / (X.std((1, 2), keepdims=True) + 0.1)),
    (nn.Reshape([0, 2, -1], start=1), [X], X.reshape(2, 3, 2, 2)),
    (nn.Reshape([-1], stop=-1), [X], X.reshape(6, 4)),
    (nn.Repeat(3, dim=-2), [X], np.tile(X, (1, 3, 1))),
    (nn.Crop([1, 2]), [X, Y[:1, :2, :2]], X[:, 1:3, 2:4]),
]


@pytest.mark.parametrize(("layer", "arrays", "expected"), CASES, ids=[repr(x[0]) for x in CASES])
def test_values_and_gradients(layer, arrays, expected):
    first, *others = map(sp.tensor, arrays)
    assert_close(layer(first, *others), expected)

    def total(x):
        return weighted_total([layer(x, *others), x])

    total(first.requires_grad_()).backward()
    assert_is_gradient([first.grad], total, [arrays[0]])


def test_a_flat_input_is_standardized_with_a_finite_gradient():
    x = sp.ones(1, 4).requires_grad_()
    weighted_total([nn.Standardize(1, eps=0.1)(x)]).backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Elementwise("sin"), "choose from identity, abs"),
        (lambda x: nn.Combine("sum")(x, x[:1]), r"\(1, 3, 4\) is not that of \(2, 3, 4\)"),
        (lambda x: nn.Affine([4])(x), "from dimension 1 on"),
        (lambda x: nn.Reshape([6, 4, 1, 0])(x), "has no size to keep"),
        (lambda x: nn.Crop([1])(x, x), "does not lie inside"),
        (lambda x: nn.BatchNorm1d(3, track_running_stats=False, frozen=True), "frozen needs"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(sp.tensor(X))


def test_frozen_batch_norm_trains_as_it_evaluates():
    norm, x = nn.BatchNorm1d(3, eps=0, frozen=True), sp.randn(5, 3)
    norm.running_var.fill_(4)
    assert_close(norm(x), x / 2)
    assert_same(norm.running_mean, sp.zeros(3))


def tied(shared, width=3):
    layers = [
        {"name": "a.1", "type": "Linear", "out_features": 3},
        {"name": "b", "type": "Linear", "out_features": width},
    ]
    return sp.FeedForwardNet([{"name": "x", "shape": ["batch", 3]}], layers, shared=shared)


def test_shared_weights_stay_shared_through_the_description():
    net = sp.FeedForwardNet(**json.loads(json.dumps(tied({"b.weight": "a.1.weight"}).to_config())))
    assert net["b"].weight is net["a.1"].weight
    assert [name for name, _ in net.named_parameters()] == ["a.1.weight", "a.1.bias", "b.bias"]


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (["b.weight"], "must be a dict"),
        ({"b.weights": "a.1.weight"}, "did you mean 'b.weight'"),
        ({"b.bias": "b.bias"}, "which shares"),
        ({"b.weight": "a.1.weight"}, r"shape \(2, 3\), cannot share"),
    ],
)
def test_faulty_sharing(shared, message):
    with pytest.raises(ValueError, match=message):
        tied(shared, width=2)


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
