"""Feed-forward layers and losses against PyTorch, and where their arithmetic is delicate."""

import numpy as np
import pytest
from helpers import assert_close, assert_same
from twins import differentiated, twins

import sampan as sp
from sampan import nn
from sampan.nn import functional as F

RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((5, 3, 19), np.float32)
TOKENS = RNG.integers(0, 7, (5, 6))
LABELS = np.array([2, -100, 0, 1, 1])

LAYERS = {
    "linear": (lambda nn: nn.Linear(19, 33), FEATURES),
    "linear on a vector": (lambda nn: nn.Linear(19, 1, bias=False), FEATURES[0, 0]),
    "embedding": (lambda nn: nn.Embedding(7, 19), TOKENS),
    "padded embedding": (lambda nn: nn.Embedding(7, 19, padding_idx=-2), TOKENS.astype(np.int32)),
    "layer norm": (lambda nn: nn.LayerNorm(19), FEATURES),
    "layer norm of two axes": (lambda nn: nn.LayerNorm((3, 19), 0.1, bias=False), FEATURES),
    "plain layer norm": (lambda nn: nn.LayerNorm(19, elementwise_affine=False), FEATURES),
    "perceptron": (
        lambda nn: nn.Sequential(
            nn.Linear(19, 70), nn.ReLU(), nn.Linear(70, 9), nn.Tanh(), nn.Sigmoid()
        ),
        FEATURES,
    ),
    "mean loss": (lambda nn: nn.CrossEntropyLoss(), FEATURES[:, 0] * 30, LABELS),
    "summed loss": (
        lambda nn: nn.CrossEntropyLoss(ignore_index=1, reduction="sum"),
        FEATURES,
        RNG.integers(0, 3, (5, 19)),
    ),
    "each loss": (lambda nn: nn.CrossEntropyLoss(reduction="none"), FEATURES[:, 0], LABELS),
    "one loss": (lambda nn: nn.CrossEntropyLoss(), FEATURES[0, 0], np.array(18)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(0.1)
def test_values_and_gradients_match_pytorch(name, mode, torch, device):
    make, *arrays = LAYERS[name]
    ours, peer = twins(torch, make, device)
    assert_close(
        differentiated(sp, ours, arrays, ours.parameters(), mode, device),
        differentiated(torch, peer, arrays, peer.parameters()),
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_matches_pytorch(approximate, mode, torch):
    def gelu_of(library):
        return lambda x: library.nn.functional.gelu(x, approximate=approximate)

    assert_close(
        differentiated(sp, gelu_of(sp), [FEATURES], mode=mode),
        differentiated(torch, gelu_of(torch), [FEATURES]),
    )


def test_weights_start_from_pytorchs_distributions():
    for layer, bound in [(nn.Linear(100, 200), 0.1), (nn.GRU(8, 64), 0.125)]:
        for parameter in layer.parameters():
            assert -bound <= parameter.min() < -0.9 * bound
            assert 0.9 * bound < parameter.max() <= bound
    table = nn.Embedding(100, 100, padding_idx=3).weight
    assert table.std().item() == pytest.approx(1, abs=0.03)
    assert not table[3].any()


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_dropout_scales_what_it_keeps_and_passes_the_gradient_the_same_way(p, mode):
    @mode
    def function(x):
        y = F.dropout(x, p)
        return y, sp.autograd.grad(y.sum(), x)[0], F.dropout(x, p, training=False)

    x = sp.ones(20_000, requires_grad=True)
    y, grad, evaluated = function(x)
    assert_same([grad, evaluated], [y, x])
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.01)
    assert_close(y * (1 - p), (y != 0).float())


@pytest.mark.parametrize(
    ("activation", "low", "high", "slope"),
    [
        (F.sigmoid, 0, 1, 0),
        (F.tanh, -1, 1, 0),
        (F.gelu, 0, 100, 1),
        (lambda x: F.gelu(x, "tanh"), 0, 100, 1),
    ],
    ids=["sigmoid", "tanh", "gelu", "approximate gelu"],
)
@pytest.mark.sampled(1, eager=False)
def test_activations_saturate_in_lanes_and_tails(activation, low, high, slope, mode, device):
    @mode
    def function(x):
        y = activation(x)
        return y, sp.autograd.grad(y.sum(), x)

    def alternating(*pair):
        return sp.tensor(pair, dtype=sp.float32, device=device).repeat(35)

    outcome = function(alternating(-100, 100).requires_grad_())
    assert_close(outcome, [alternating(low, high), alternating(0, slope)], 1e-6, scale=1)


def test_layer_norm_keeps_the_variance_of_large_values(mode, device):
    normalized = mode(nn.LayerNorm(4).to(device))(
        sp.tensor([30000.0, 30001, 30002, 30003], device=device)
    )
    assert normalized.tolist() == pytest.approx([-1.342, -0.447, 0.447, 1.342], abs=1e-3)


@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.sampled(1, eager=False)
def test_cross_entropy_with_nothing_to_average_is_zero(rows, mode, device):
    logits, targets = FEATURES[:rows, 0], np.full(rows, -100)
    loss, grad, _ = differentiated(sp, F.cross_entropy, [logits, targets], mode=mode, device=device)
    assert loss == 0
    assert grad.shape == logits.shape
    assert not grad.any()


def test_cross_entropy_allows_classes_to_be_masked_out(mode):
    logits = np.array([[0, -np.inf, 0]], np.float32)
    loss, grad, _ = differentiated(sp, F.cross_entropy, [logits, np.array([0])], mode=mode)
    assert loss == pytest.approx(np.log(2))
    assert grad[0, 0] == pytest.approx(-grad[0, 2])
    assert grad[0, 1] == 0


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x, i: F.cross_entropy(x, i * 3), IndexError, "target 3 is out of range for size 3"),
        (lambda x, i: F.cross_entropy(x, -i), IndexError, "target -1 is out of range"),
        (lambda x, i: F.embedding(i * 2, x), IndexError, "embedding: index 2 is out of range"),
        (lambda x, i: F.embedding(-i, x), IndexError, "embedding: index -1 is out of range"),
        (lambda x, i: F.embedding(x, x), TypeError, "must be an integer, not float32"),
        (lambda x, i: F.cross_entropy(x.T, i), ValueError, r"cross_entropy: .*\(2,\).*\(3, 2\)"),
        (lambda x, i: F.cross_entropy(x, i, reduction="avg"), ValueError, "not 'avg'"),
        (lambda x, i: F.linear(x, x.T), ValueError, r"linear: .*\(2, 3\).*\(3, 2\)"),
        (lambda x, i: F.layer_norm(x, [2]), ValueError, r"layer_norm: .*\(2, 3\).*\(2,\)"),
        (lambda x, i: F.dropout(x, 1.5), ValueError, "1.5 is not between 0 and 1"),
    ],
)
def test_mistakes_are_named(mistake, error, message, mode, device):
    with pytest.raises(error, match=message):
        mode(mistake)(sp.ones(2, 3, device=device), sp.tensor([0, 1], device=device))
