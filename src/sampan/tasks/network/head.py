"""What a network's outputs mean: as answers, as scores against labels, and as a loss."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from sampan.core.tensor import Tensor
from sampan.data import Dataset, Images
from sampan.data.dataset import Lazy
from sampan.data.files import printable
from sampan.data.images.stores import NO_LABEL, labelled_by, numbered, renumbered
from sampan.formats.caffe import Loss
from sampan.ir.node import Array
from sampan.metrics import Accuracy
from sampan.nn import functional as F
from sampan.nn.net.interface import Port
from sampan.tasks.classes import count_through, likeliest, ranking, score_rankings
from sampan.tasks.images import label_predictions, tabbed
from sampan.tasks.network.body import Outputs, Ports
from sampan.tasks.network.reader import Part
from sampan.tasks.network.settings import Settings
from sampan.tasks.predict import Predictions
from sampan.tasks.task import Scores

_SUM_OF_ONE = 1e-5  # how far from 1 the float32 probabilities of a softmax may sum
_LEAST_PROBABILITY = 1e-30


@dataclasses.dataclass(frozen=True)
class Head:
    output: str  # that answers in brief
    has_classes: bool
    ending: str  # the type of the layer or operator that makes it
    classes: tuple[str, ...] | None

    @staticmethod
    def of(
        settings: Settings, ports: Ports, classes: tuple[str, ...] | None, takes_images: bool
    ) -> Head:
        """Unless the settings say, classes are told by their labels, a softmax, or the shapes."""
        port = ports.value(settings.output) if settings.output else ports.main_output()
        is_softmax = ports.before_softmax(port.name) is not None
        count = _class_count(port)
        is_usual = port.name in [x.name for x in ports.outputs] or is_softmax
        has_classes = settings.classify
        if has_classes is None:
            is_only = takes_images and (len(ports.outputs) == 1 or bool(settings.output))
            has_classes = is_usual and bool(classes or (count and (is_softmax or is_only)))
        head = Head(port.name, has_classes, ports.maker(port.name).type, classes)
        if has_classes and count:
            head.class_names(count)
        return head

    @property
    def gives_probabilities(self) -> bool:
        return self.ending in ("Softmax", "Sigmoid")

    def are_probabilities(self, scores: Array) -> bool:
        """By the graph, or else by the numbers."""
        is_whole = abs(scores.sum(dtype=np.float64) - 1) <= _SUM_OF_ONE
        return self.gives_probabilities or bool(is_whole and scores.min() >= 0)

    def class_names(self, count: int) -> Sequence[str]:
        if self.classes and len(self.classes) != count:
            raise ValueError(
                f"there are {len(self.classes):,} labels, but {self.output!r} has {count:,} scores"
            )
        return self.classes or Lazy(str, count)

    def answer(self, outputs: Outputs, top_k: int) -> dict[str, Any]:
        values = {name: _as_lists(x) for name, x in outputs.items()}
        return self._likeliest(outputs, top_k) | {"outputs": values}

    def predictions(self, paths: Sequence[str], each: Sequence[Outputs], top_k: int) -> Predictions:
        """Numbers become text only as they are read, since that takes ten times their memory."""
        names, count = list(map(printable, paths)), len(each)

        def line(n: int) -> str:
            cells = {name: " ".join(map(str, x.flat)) for name, x in each[n].items()}
            if len(cells) == 1:
                return tabbed(names[n], *cells.values())
            return tabbed(names[n], *(cell for pair in cells.items() for cell in pair))

        def row(n: int) -> dict[str, Any]:
            return {name: dict(enumerate(x.flat)) for name, x in each[n].items()}

        lines: Sequence[str] = Lazy(line, count)
        table: Sequence[Any] | None = Lazy(row, count)
        if self.has_classes:
            labelled = label_predictions(paths, [self._likeliest(x, top_k) for x in each])
            lines, table = labelled.lines, labelled.table
        said = Lazy(lambda n: {"input": names[n], **self.answer(each[n], top_k)}, count)
        main = [outputs[self.output] for outputs in each]
        array = np.stack(main) if len({x.shape for x in main}) == 1 else None
        return Predictions(Dataset({"input": names}), said, lines, table, array)

    def targets(self, part: Part, size: int) -> Array:
        """For an output of `size` numbers: each example's class, or those numbers."""
        return (
            _class_numbers(part, self.class_names(size))
            if self.has_classes
            else _numbers(part, size)
        )

    def score(self, parts: Sequence[Part], each: Iterable[Outputs], top_k: int) -> Scores:
        each = iter(each)
        first = next(each)
        size = (self._logarithms(first) if self.has_classes else first[self.output]).size
        targets = np.concatenate([self.targets(part, size) for part in parts])
        pairs = zip(chain([first], each), targets, strict=True)
        if not self.has_classes:
            errors = (x[self.output].ravel() - y.astype(np.float64) for x, y in pairs)
            loss = fmean(np.square(error).mean() for error in errors)
            return {"loss": loss, "rmse": math.sqrt(loss), "examples": len(targets)}

        classes, ranked, losses = self.class_names(size), [], []
        for outputs, label in pairs:
            scores = self._log_probabilities(outputs)
            ranked.append([classes[n] for n in ranking(scores, top_k)])
            losses.append(-float(scores[label]))
        true = [classes[n] for n in targets.tolist()]
        return {"loss": fmean(losses), **score_rankings(ranked, true, top_k, size)}

    def _likeliest(self, outputs: Outputs, top_k: int) -> dict[str, Any]:
        if not self.has_classes:
            return {}
        is_each_apart = self.ending == "Sigmoid"  # so that they need not sum to 1
        scores = self._logarithms(outputs) if is_each_apart else self._log_probabilities(outputs)
        return likeliest(scores, self.class_names(len(scores)), top_k)

    def _log_probabilities(self, outputs: Outputs) -> Array:
        scores = self._logarithms(outputs)
        normalised: Array = scores - np.logaddexp.reduce(scores)
        return normalised

    def _logarithms(self, outputs: Outputs) -> Array:
        """The scores may be logits, probabilities or their logarithms."""
        given = outputs[self.output]
        if given.size != max(given.shape, default=0) or given.size < 2:
            raise ValueError(
                f"{self.output!r} has the shape {given.shape} for an example, not a score for each "
                "class; set classify=false, or choose another output"
            )
        scores = given.astype(np.float64).ravel()
        if not np.isfinite(scores.max()):
            raise FloatingPointError(f"{self.output!r} is not finite; check the input's values")
        if self.are_probabilities(scores):
            scores = np.log(scores.clip(min=np.finfo(np.float32).tiny))
        return scores


class TrainingLoss:
    """The losses that came with a network, or else the usual one.

    It takes the network's `values`, of which the first gives the answer. That one lies before any
    final softmax. Where the graph makes probabilities in another way, `gives_probabilities` says
    so, and the loss takes their logarithm instead.
    """

    def __init__(
        self, head: Head, ports: Ports, losses: Sequence[Loss], gives_probabilities: bool
    ) -> None:
        logits = ports.before_softmax(head.output) if head.has_classes else None
        self._has_classes = head.has_classes
        self._gives_probabilities = gives_probabilities and logits is None
        self._losses = losses
        computed = [name for loss in losses for name in loss.inputs if name in ports.origins]
        self.values = tuple(dict.fromkeys([logits or head.output, *computed]))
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


def classes_in(part: Part) -> list[str]:
    return _labels(part)[1]


def _labels(part: Part) -> tuple[Array, list[str]]:
    """Positions, and the names that they are positions in."""
    assert part.labels is not None
    if isinstance(part, Images):
        return part.labels, part.classes
    rows = numbered(np.zeros((len(part.labels), 1, 1, 1), np.uint8), part.source)
    try:
        return labelled_by(rows, part.labels, None, part.source)[1:]
    except ValueError as error:
        raise ValueError(f"{error}; to compare numbers instead, set classify=false") from None


def _class_numbers(part: Part, classes: Sequence[str]) -> Array:
    """Each example's position in `classes`."""
    labels, names = _labels(part)
    if count_through(names, classes):
        names = [classes[int(name)] for name in names]
    numbers = renumbered(labels, names, classes)
    for row in np.flatnonzero(numbers == NO_LABEL)[:1]:
        raise ValueError(
            f"{part.names[row] if isinstance(part, Images) else part.source}: the class "
            f"{names[labels[row]]!r} is none of the network's {len(classes):,}, such as "
            f"{classes[0]!r}; the setting labels names those"
        )
    return numbers


def _numbers(part: Part, size: int) -> Array:
    """The numbers that an output of `size` for each example should have, as (examples, size)."""
    if isinstance(part, Images):
        raise ValueError(
            f"{part.names[0]} has a class, but the network is not known to score classes; "
            "set classify=true, and output to the value that does"
        )
    labels = part.labels
    assert labels is not None
    if labels.dtype.kind not in "biuf" or labels.size != len(labels) * size:
        raise ValueError(
            f"{part.source}: the labels are {labels.dtype} {labels.shape}, but the network gives "
            f"{size:,} numbers for each example; if those score classes, set classify=true"
        )
    return labels.reshape(len(labels), size).astype(np.float32)


def _class_count(port: Port) -> int | None:
    """The length of a value that is declared as one vector for each example."""
    match [axis for axis in (port.shape or ())[1:] if axis != 1]:
        case [int(count)]:
            return count
    return None


def _as_lists(array: Array) -> Any:
    return (array if array.dtype.kind in "biuf" else array.astype(np.float32)).tolist()


def _term(loss: Loss, inputs: list[Tensor]) -> Tensor:
    try:
        return loss(*inputs) * loss.weight
    except (TypeError, LookupError) as error:  # its options come from a file
        raise ValueError(f"the loss {loss.name!r} cannot be computed: {error!r}") from error


def _rows(value: Tensor, target: Tensor) -> Tensor:
    return value.reshape(target.shape[0], -1).float()
