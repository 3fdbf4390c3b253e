"""What a network's outputs mean, and how they are written down."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from sampan.data import Dataset
from sampan.data.dataset import Lazy
from sampan.data.files import printable
from sampan.ir.node import Array
from sampan.nn.net.interface import Port
from sampan.tasks.classify_images import answers
from sampan.tasks.images import tabbed
from sampan.tasks.network.ports import Ports
from sampan.tasks.network.running import Outputs
from sampan.tasks.network.settings import Settings
from sampan.tasks.predictions import Predictions

_SUM_OF_ONE = 1e-5  # how far from 1 the float32 probabilities of a softmax may sum


@dataclasses.dataclass(frozen=True)
class Meaning:
    output: str  # that answers in brief
    has_classes: bool
    ending: str  # the type of the layer or operator that makes it
    classes: tuple[str, ...] | None

    @staticmethod
    def of(
        settings: Settings, ports: Ports, classes: tuple[str, ...] | None, takes_images: bool
    ) -> Meaning:
        """Unless the settings say, classes are told by their labels, a softmax, or the shapes."""
        port = ports.value(settings.output) if settings.output else ports.main_output()
        is_softmax = ports.before_softmax(port.name) is not None
        count = class_count(port)
        is_usual = port.name in [x.name for x in ports.outputs] or is_softmax
        has_classes = settings.classify
        if has_classes is None:
            is_only = takes_images and (len(ports.outputs) == 1 or bool(settings.output))
            has_classes = is_usual and bool(classes or (count and (is_softmax or is_only)))
        meaning = Meaning(port.name, has_classes, ports.maker(port.name).type, classes)
        if has_classes and count:
            meaning.class_names(count)
        return meaning

    def class_names(self, count: int) -> Sequence[str]:
        if self.classes and len(self.classes) != count:
            raise ValueError(
                f"there are {len(self.classes):,} labels, but {self.output!r} has {count:,} scores"
            )
        return self.classes or Lazy(str, count)

    def log_probabilities(self, outputs: Outputs) -> Array:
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

    @property
    def gives_probabilities(self) -> bool:
        return self.ending in ("Softmax", "Sigmoid")

    def are_probabilities(self, scores: Array) -> bool:
        """By the graph, or else by the numbers."""
        is_whole = abs(scores.sum(dtype=np.float64) - 1) <= _SUM_OF_ONE
        return self.gives_probabilities or bool(is_whole and scores.min() >= 0)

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
            labelled = answers.label_predictions(paths, [self._likeliest(x, top_k) for x in each])
            lines, table = labelled.lines, labelled.table
        said = Lazy(lambda n: {"input": names[n], **self.answer(each[n], top_k)}, count)
        main = [outputs[self.output] for outputs in each]
        array = np.stack(main) if len({x.shape for x in main}) == 1 else None
        return Predictions(Dataset({"input": names}), said, lines, table, array)

    def _likeliest(self, outputs: Outputs, top_k: int) -> dict[str, Any]:
        if not self.has_classes:
            return {}
        is_each_apart = self.ending == "Sigmoid"  # so that they need not sum to 1
        scores = self._logarithms(outputs) if is_each_apart else self.log_probabilities(outputs)
        return answers.answer(scores, self.class_names(len(scores)), top_k)


def class_count(port: Port) -> int | None:
    """The length of a value that is declared as one vector for each example."""
    match [axis for axis in (port.shape or ())[1:] if axis != 1]:
        case [int(count)]:
            return count
    return None


def _as_lists(array: Array) -> Any:
    return (array if array.dtype.kind in "biuf" else array.astype(np.float32)).tolist()
