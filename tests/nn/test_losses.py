"""Losses against PyTorch, and where there is nothing to average."""

import numpy as np
import pytest
from helpers import assert_close
from twins import differentiated

import sampan as sp
from sampan.nn import functional as F

RNG = np.random.default_rng(0)
SCORES = RNG.standard_normal((5, 3, 4), np.float32) * 3
CHANCES = RNG.uniform(0.05, 0.95, (5, 3, 4)).astype(np.float32)
LABELS = RNG.choice([0, 1, 2, -100], (5, 4))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_values_and_gradients_match_pytorch(reduction, mode, torch):
    def losses(library):
        by_class, by_column = library.tensor([0.5, 2, 1]), library.tensor([1, 0.2, 3, 2])

        def make(name, *weight, **options):
            return getattr(library.nn, name)(*weight, reduction=reduction, **options)

        return lambda x, p, labels: [
            make("CrossEntropyLoss", by_class)(x, labels),
            make("CrossEntropyLoss", label_smoothing=0.1)(x, labels),
            make("CrossEntropyLoss", by_class, label_smoothing=0.2)(x, labels),
            make("CrossEntropyLoss")(x, p),
            make("CrossEntropyLoss", by_class, label_smoothing=0.2)(x, p),
            make("NLLLoss", by_class, ignore_index=1)(x, labels.clamp(min=0)),
            make("BCELoss", by_column)(p, x.sigmoid()),
            make("BCEWithLogitsLoss")(x * 30, p),
            make("BCEWithLogitsLoss", by_column, pos_weight=by_class[:, None])(x, p),
            make("MSELoss")(x, p),
            make("L1Loss")(x, p),
        ]

    arrays = [SCORES, CHANCES, LABELS]
    assert_close(
        differentiated(sp, losses(sp), arrays, mode=mode),
        differentiated(torch, losses(torch), arrays),
    )


def test_a_certain_mistake_has_pytorchs_finite_loss_and_gradient(mode, torch):
    def loss(library):
        target = library.tensor([1.0, 0, 1])
        return lambda p: library.nn.BCELoss(reduction="none")(p, target)

    arrays = [np.float32([0, 1, 1e-20])]
    assert_close(
        differentiated(sp, loss(sp), arrays, mode=mode), differentiated(torch, loss(torch), arrays)
    )


def test_a_mean_over_nothing_is_zero(mode):
    def losses(x, labels):
        weighted = F.cross_entropy(x, labels, sp.ones(3), label_smoothing=0.1)
        return [weighted, F.nll_loss(x, labels), F.mse_loss(x[:0], x[:0] + 1)]

    *values, grad, _ = differentiated(sp, losses, [SCORES, np.full((5, 4), -100)], mode=mode)
    assert values == [0, 0, 0]
    assert not grad.any()


def test_a_soft_target_allows_classes_to_be_masked_out():
    loss = F.cross_entropy(sp.tensor([0, -np.inf, 0]), sp.tensor([0.5, 0, 0.5]))
    assert loss.item() == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: F.mse_loss(x[:, :1], x[:, 0]), r"target \(2,\) .* input \(2, 1\)"),
        (lambda x: F.cross_entropy(x, x, sp.ones(2)), "each of the 3 classes"),
        (lambda x: F.cross_entropy(x, x, ignore_index=0), "needs class numbers"),
        (lambda x: F.cross_entropy(x, x, label_smoothing=2), "label_smoothing 2"),
        (lambda x: F.binary_cross_entropy(x[0], x[0], x), "cannot be broadcast"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(sp.ones(2, 3))
