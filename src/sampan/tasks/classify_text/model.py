"""A text classifier as its users meet it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset
from sampan.data.files import Files
from sampan.data.text.labelled import Labelled, read_with_roles
from sampan.tasks.class_scores import score_classes
from sampan.tasks.classify_text.bag import Bag
from sampan.tasks.classify_text.embedded import Embedded
from sampan.tasks.classify_text.finetuned import FineTuned
from sampan.tasks.classify_text.labels import Labels, Rows
from sampan.tasks.classify_text.method import Encoded, Method, Texts
from sampan.tasks.classify_text.settings import Settings
from sampan.tasks.example import Example
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.predictions import Predictions
from sampan.training.trainer import StaticTrainer
from sampan.zoo.text_classifiers import SUMMARIES


class TextClassifier(TaskModel[Settings]):
    """Labels texts.

    An example is a text, or a tuple of texts. Its answer has a "label", or "labels" if there may be
    several, and the "probabilities" by class.
    """

    task = "classify-text"
    _settings_type = Settings

    def __init__(self, settings: Settings, labels: Labels, method: Method) -> None:
        self.settings = settings
        self.network = method.network.eval()
        self._labels = labels
        self._method = method
        self._runner = StaticTrainer(self.network)

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels, in the order of the network's outputs."""
        return self._labels.classes

    def _predict(self, examples: Iterable[str | Texts], settings: Settings) -> list[Answer]:
        rows = [(x,) if isinstance(x, str) else x for x in examples]
        count = len(self.settings.text)
        for number, row in enumerate(rows, 1):
            are_texts = isinstance(row, tuple | list) and all(isinstance(x, str) for x in row)
            if not are_texts or len(row) != count:
                wanted = "a text" if count == 1 else f"{count} texts"
                raise ValueError(f"example {number} must be {wanted}, not {row!r:.80}")
        return self._answers(rows, settings)

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        read = read_like(files, settings, self.settings, self.classes, need_labels=False)
        answers = self._answers(read.examples["texts"], settings)
        separator = settings.separator or "\t"
        lines = [separator.join(x["labels"]) if "labels" in x else x["label"] for x in answers]
        return Predictions(read.inputs, answers, lines)

    def _answers(self, examples: Sequence[Texts], settings: Settings) -> list[Answer]:
        require_threshold(settings, self.settings, self._labels)
        if not examples:
            return []
        encoded = self._method.encode(examples, settings.max_length)
        if encoded.truncated:
            print(
                f"{encoded.truncated:,} of {len(examples):,} examples are too long, and only their "
                "beginnings were read; see the setting max_length",
                file=sys.stderr,
            )
        probabilities = self._labels.probabilities(self._logits(encoded))
        return [self._labels.answer(row, settings.threshold) for row in probabilities]

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        examples = read_like(files, settings, self.settings, self.classes).examples
        require_fitting(examples, self._labels)
        require_threshold(settings, self.settings, self._labels)
        found = {label for row in examples["labels"] for label in row}
        if found and found.isdisjoint(self.classes):
            raise ValueError(
                f"{examples.where(0)}: no label, such as {min(found)!r}, is one of the model's "
                f"classes, such as {self.classes[0]!r}; name the right column with --label"
            )
        encoded = self._method.encode(examples["texts"], settings.max_length)
        return self._score(encoded, examples["labels"], settings)

    def _score(self, encoded: Encoded, true: Rows, settings: Settings) -> Scores:
        """A label that the model lacks is an error in every score but the loss, which omits it."""
        labels, logits = self._labels, self._logits(encoded)
        predicted = [labels.choose(x, settings.threshold) for x in labels.probabilities(logits)]
        return {
            "loss": float(labels.loss()(logits, tensor(labels.targets(true)))),
            **score_classes(predicted, true, micro=labels.several),
            "examples": len(true),
            "truncated": encoded.truncated,
            "unseen": sum(len(labels.numbers(row)) < len(row) for row in true),
        }

    def _logits(self, encoded: Encoded) -> Tensor:
        batches = encoded.batches(self.settings.batch_size)
        logits = np.concatenate([x.numpy() for x in self._runner.predict(batches)])
        return tensor(logits[np.argsort(batches.order())])

    def _example(self) -> Example:
        forms = self._method.input_forms(len(self.settings.text))
        return Example.of(self.network, forms, ["logits"])

    def _note(self) -> dict[str, Any]:
        if not isinstance(self._method, Bag):
            return super()._note()
        return super()._note() | {"keys": self._method.network.keys.tolist()}

    def _describe(self) -> dict[str, Any]:
        labels = self._labels
        described = {"classes": labels.classes, "several": labels.several}
        return described | {"optional": labels.optional} | self._method.describe()

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        labels = Labels(tuple(metadata["classes"]), metadata["several"], metadata["optional"])
        method = method_for(settings).rebuild(settings, len(labels.classes), metadata)
        return cls(settings, labels, method)


def method_for(settings: Settings) -> type[Method]:
    if settings.model == "bow":
        return Bag
    return Embedded if settings.model in SUMMARIES else FineTuned


def read_like(
    files: Files,
    settings: Settings,
    trained: Settings,
    classes: Sequence[str],
    need_labels: bool = True,
) -> Labelled:
    """Read as `settings` say, and otherwise by any columns and classes that a model has known."""
    read = read_with_roles(
        files,
        text=settings.text,
        label=settings.label,
        encoding=settings.encoding,
        need_labels=need_labels,
        format=settings.format,
        separator=settings.separator,
        known_text=trained.text,
        known_label=trained.label,
        known_classes=classes,
    )
    if trained.text and len(read.text) != len(trained.text):
        raise ValueError(
            f"{read.inputs.where(0)}: the model reads the columns {', '.join(trained.text)}, but "
            f"is given {', '.join(read.text)}; name as many with --text"
        )
    return read


def require_threshold(settings: Settings, before: Settings, labels: Labels) -> None:
    """With one label an example, a new threshold would be ignored."""
    if not labels.several and settings.threshold != before.threshold:
        raise ValueError(
            "the setting threshold is for examples with several labels; these get their likeliest "
            "class, so compare the probabilities with your threshold"
        )


def require_fitting(examples: Dataset, labels: Labels) -> None:
    for position, row in enumerate(() if labels.several else examples["labels"]):
        if len(row) != 1:
            raise ValueError(
                f"{examples.where(position)} has {len(row)} labels, but the model learnt from "
                "examples that have one each"
            )
