"""Under a Trainer, metrics read a batch as its loss does."""

import math

import pytest

import sampan as sp
from sampan import nn
from sampan.metrics import RMSE, Accuracy, Perplexity
from sampan.nn import functional as F

pytestmark = pytest.mark.on_numpy


def scores(loss, metric, output, target):
    trainer = sp.Trainer(nn.Identity(), loss=loss, metrics=[metric])
    (score,) = (x for name, x in trainer.evaluate([(output, target)]).items() if name != "loss")
    return score


def masked_mean(losses, mask):
    return (losses * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    "loss",
    [
        nn.BCELoss(),
        lambda p, y: F.binary_cross_entropy(p, y),
        lambda p, y: -(y * p.clamp(1e-6, 1).log() + (1 - y) * (1 - p).clamp(1e-6, 1).log()).mean(),
        F.mse_loss,
    ],
)
def test_a_loss_of_probabilities_puts_the_threshold_at_a_half(loss):
    assert (
        scores(loss, Accuracy(), sp.tensor([0.01, 0.4, 0.6, 0.7]), sp.tensor([0.0, 0, 1, 0]))
        == 0.75
    )


@pytest.mark.parametrize(
    "loss", [nn.BCEWithLogitsLoss(), lambda x, y: F.binary_cross_entropy(x.sigmoid(), y)]
)
def test_a_loss_of_logits_puts_it_at_zero(loss):
    assert scores(loss, Accuracy(), sp.tensor([0.01, 0.4, 0.6]), sp.ones(3)) == 1


def test_perplexity_follows_a_loss_of_probabilities():
    output, target = sp.tensor([[0.25, 0.5, 0.25], [0.5, 0.25, 0.25]]), sp.tensor([0, 1])
    assert scores(lambda p, y: F.nll_loss(p.log(), y), Perplexity(), output, target) == 4


# Of the rows whose class is not 0, the first is wrong, and the others right beyond any gradient.
LOGITS = sp.tensor([[0, 0, 1.0], [0, 9, 0], [0, 999, 0], [0, 0, 999], [0, 0, 9], [0, 999, 0]])
CLASSES = sp.tensor([1, 0, 1, 2, 0, 1])


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (lambda x, y: F.cross_entropy(x, y, ignore_index=0), CLASSES),
        (lambda x, y: masked_mean(F.cross_entropy(x, y, reduction="none"), y > 0), CLASSES),
        (nn.CrossEntropyLoss(sp.tensor([0.0, 1, 2])), CLASSES),
        (
            lambda x, y: masked_mean(F.cross_entropy(x, y[1], reduction="none"), y[0]),
            (CLASSES.float().clamp(max=1), CLASSES),
        ),
    ],
    ids=["ignore_index", "mask", "no weight", "container"],
)
def test_classes_that_the_loss_ignores_are_left_out(loss, target):
    assert scores(loss, Accuracy(), LOGITS, target) == 3 / 4


def test_numbers_that_the_loss_ignores_are_left_out_but_exact_and_far_ones_count():
    def truncated(output, target):
        errors = sp.where(target.isnan(), 0.0, output - target)
        return errors.square().clamp(max=1).sum() / (~target.isnan()).sum()

    output, target = sp.tensor([1.0, 5, 40, 7]), sp.tensor([1, math.nan, 43, 7])
    assert scores(truncated, RMSE(), output, target) == pytest.approx(math.sqrt(3))


def test_a_batch_that_is_ignored_altogether_adds_nothing():
    def loss(x, y):
        return masked_mean(F.cross_entropy(x, y, reduction="none"), y > 0)

    trainer = sp.Trainer(nn.Identity(), loss=loss, metrics=[Accuracy()])
    found = trainer.evaluate([(LOGITS, CLASSES * 0), (LOGITS, CLASSES)])
    assert found == pytest.approx({"loss": loss(LOGITS, CLASSES).item(), "accuracy": 3 / 4})


@pytest.mark.parametrize("classes", [[[0, 0, 1], [2, 1, 1]], [[1, 0, 2], [0, 1, 2]]])
@pytest.mark.parametrize("axis", [1, 2])
def test_the_axis_of_classes_is_found_though_it_is_as_long_as_time(classes, axis):
    target, predicted = sp.tensor(classes), sp.tensor([[0, 0, 0], [2, 2, 1]])
    output = sp.eye(3)[predicted].transpose(axis, 2)
    loss = lambda x, y: F.cross_entropy(x.transpose(1, axis), y)  # noqa: E731
    assert scores(loss, Accuracy(), output, target) == (predicted == target).sum().item() / 6


def test_a_loss_that_shifts_its_targets_is_refused():
    def loss(x, y):
        return F.cross_entropy(x[:, :-1].flatten(0, 1), y[:, 1:].flatten())

    with pytest.raises(ValueError, match="shifts one against the other"):
        scores(loss, Accuracy(), sp.randn(1, 5, 7), sp.arange(5)[None])


def test_a_subclass_that_picks_its_output_is_told_what_the_loss_ignores():
    class OfSecond(Accuracy):
        def update(self, output, target):
            super().update(output[1], target)

    def loss(output, target):
        return output[0].mean() + F.cross_entropy(output[1], target, ignore_index=0)

    output = sp.ones(6, 2, 2), LOGITS
    assert scores(loss, OfSecond(), output, CLASSES) == 3 / 4
    with pytest.raises(TypeError, match="in a subclass, override update"):
        scores(loss, Accuracy(), output, CLASSES)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y, reduction="none").topk(4).values.mean(),
        lambda x, y: F.cross_entropy(x * 500, y),
        lambda x, y: F.mse_loss(x.softmax(1) @ sp.arange(5.0), y.float()),
    ],
    ids=["hardest examples", "low temperature", "ordinal"],
)
def test_a_loss_that_ignores_no_target_has_all_classes_scored(loss):
    output, target = sp.randn(41, 5), sp.arange(41) % 5
    output[:20] += 9 * sp.eye(5)[target[:20]]
    expected = (output.argmax(1) == target).sum().item() / 41
    assert scores(loss, Accuracy(), output, target) == expected


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.mse_loss(x.clamp(1, 5), y),
        lambda x, y: (x - y).square().topk(3).values.mean(),
    ],
    ids=["clamped", "hardest examples"],
)
def test_a_loss_that_ignores_no_target_has_all_numbers_scored(loss):
    output, target = sp.linspace(5.5, 9, 40), sp.arange(40) % 5 + 1.0
    expected = F.mse_loss(output, target).sqrt().item()
    assert scores(loss, RMSE(), output, target) == pytest.approx(expected)


def test_a_metric_forgets_the_loss_of_an_earlier_evaluation():
    metric = Accuracy()
    scores(nn.BCELoss(), metric, sp.tensor([0.1, 0.7]), sp.ones(2))
    metric.reset()
    metric.update(sp.tensor([0.2, 3, -4]), sp.tensor([1, 1, 0]))
    assert metric.compute() == {"accuracy": 1}
