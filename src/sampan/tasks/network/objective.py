"""What training makes small: the losses that came with a network, or else the usual one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sampan.core.tensor import Tensor
from sampan.formats.caffe import Loss
from sampan.metrics import Accuracy
from sampan.nn import functional as F
from sampan.tasks.network.answers import Meaning
from sampan.tasks.network.ports import Ports

_LEAST_PROBABILITY = 1e-30


class Objective:
    """A loss on the network's `values`, of which the first gives the answer.

    That one lies before any final softmax. Where the graph makes probabilities in another way,
    `gives_probabilities` says so, and the loss takes their logarithm instead.
    """

    def __init__(
        self, meaning: Meaning, ports: Ports, losses: Sequence[Loss], gives_probabilities: bool
    ) -> None:
        logits = ports.before_softmax(meaning.output) if meaning.has_classes else None
        self._has_classes = meaning.has_classes
        self._gives_probabilities = gives_probabilities and logits is None
        self._losses = losses
        computed = [name for loss in losses for name in loss.inputs if name in ports.origins]
        self.values = tuple(dict.fromkeys([logits or meaning.output, *computed]))
        targets = sorted({name for loss in losses for name in loss.inputs} - {*self.values})
        if len(targets) > 1:
            raise ValueError(
                f"the definition's losses read {', '.join(map(repr, targets))}, but this task "
                "gives one label; train it from Python, with caffe.read_model"
            )

    def scoring_classes(self) -> list[str]:
        """The values that have a score for each class."""
        heads = [loss.inputs[0] for loss in self._losses if loss.type == "SoftmaxWithLoss"]
        return list(dict.fromkeys([self.values[0], *heads]))

    def __call__(self, outputs: Sequence[Tensor], target: Tensor) -> Tensor:
        if self._losses:
            values = dict(zip(self.values, outputs, strict=True))
            terms = [_term(x, [values.get(n, target) for n in x.inputs]) for x in self._losses]
            return sum(terms[1:], terms[0])
        rows = _rows(outputs[0], target)
        if not self._has_classes:
            return F.mse_loss(rows, target)
        if self._gives_probabilities:
            rows = rows.clamp(min=_LEAST_PROBABILITY).log()
        return F.cross_entropy(rows, target)


class AccuracyOfFirst(Accuracy):
    def update(self, output: Any, target: Any) -> None:
        super().update(_rows(output[0], target), target)


def _term(loss: Loss, inputs: list[Tensor]) -> Tensor:
    try:
        return loss(*inputs) * loss.weight
    except (TypeError, LookupError) as error:  # its options come from a file
        raise ValueError(f"the loss {loss.name!r} cannot be computed: {error!r}") from error


def _rows(value: Tensor, target: Tensor) -> Tensor:
    return value.reshape(target.shape[0], -1).float()
