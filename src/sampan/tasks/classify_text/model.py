"""`TextClassifier`: how it is trained, scored, used and stored."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Loader
from sampan.data.files import Files
from sampan.data.text import labelled
from sampan.ir.node import Array
from sampan.metrics import F1, Accuracy
from sampan.optim.lr_scheduler import LambdaLR
from sampan.tasks.classes import score_classes
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.methods import Bag, Embedded, Encoded, FineTuned, Method, Texts
from sampan.tasks.classify_text.settings import NETWORKS, Settings
from sampan.tasks.holdout import Splitter
from sampan.tasks.interface import (
    Control,
    Figure,
    Interface,
    Labelled,
    Text,
    list_of,
    sample_text,
    text_interface,
)
from sampan.tasks.predict import Predictions, Predictor
from sampan.tasks.registry import register
from sampan.tasks.run import train_function
from sampan.tasks.task import (
    Answer,
    Data,
    Example,
    Objective,
    Plan,
    Purpose,
    Scores,
    Setup,
    TaskModel,
    best_by,
    carry_over,
    count_steps,
    count_weights,
    rise_and_fall,
)
from sampan.training.directory import REFIT
from sampan.zoo.text_classifiers import SUMMARIES

_WARM_UP = 0.1  # of the steps
_MOST_TO_REFIT = 50_000  # with more examples, another tenth is not worth twice the time


class SeveralLabels(BaseModel):
    labels: list[str]
    probabilities: dict[str, Figure]


@register
class TextClassifier(TaskModel[Settings, Dataset]):
    """Labels texts.

    An example is a text, or a tuple of texts. Its answer has a "label", or "labels" if there may be
    several, and the "probabilities" by class.
    """

    task = "classify-text"
    settings_type = Settings
    also_writes = (REFIT,)
    _takes_published = True

    def __init__(self, settings: Settings, labels: Labels, method: Method) -> None:
        self.settings = settings
        self.network = method.network.eval()
        self._labels = labels
        self._method = method
        self._truncated = 0  # of the examples that it is trained on
        self._predictor = Predictor(self.network, static=True)

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels, in the order of the network's outputs."""
        return self._labels.classes

    @classmethod
    def read(
        cls, files: Files, settings: Settings, model: Self | None, purpose: Purpose
    ) -> Data[Dataset]:
        trained, classes = (model.settings, model.classes) if model else (Settings(), ())
        read = _read_like(files, settings, trained, classes)
        examples = read.examples
        if model and purpose != "train":
            _require_fitting(examples, model._labels)
        if purpose == "evaluate":
            found = {label for row in examples["labels"] for label in row}
            if found and found.isdisjoint(classes):
                raise ValueError(
                    f"{examples.where(0)}: no label, such as {min(found)!r}, is one of the model's "
                    f"classes, such as {classes[0]!r}; name the right column with --label"
                )
        return Data(examples, (read.text, read.label))

    @classmethod
    def pairs(cls, examples: Dataset, settings: Settings) -> Iterable[tuple[Any, Any]]:
        """Case and spacing do not make a text new."""
        inputs = ([" ".join(x.casefold().split()) for x in texts] for texts in examples["texts"])
        return zip(inputs, examples["labels"], strict=True)

    @classmethod
    def hold_out(cls, examples: Dataset, settings: Settings, splitter: Splitter) -> Array:
        """Most combinations of several labels are too rare to stratify by."""
        has_one_each = all(len(row) == 1 for row in examples["labels"])
        return splitter.choose(settings.held_out, examples["labels"] if has_one_each else None)

    @classmethod
    def build(cls, setup: Setup[Settings, Dataset]) -> Self:
        given, earlier, examples = setup.settings, setup.earlier, setup.data.examples
        text, label = setup.data.columns
        labels = (earlier._labels if earlier else Labels(())).extended(examples["labels"])
        _require_classes(examples, labels, label)
        if not setup.begun:  # a run that has begun goes on as it is
            _refuse_idle(given, labels, earlier, has_valid=setup.valid is not None)
        is_cheap = given.model == "bow" and len(examples) <= _MOST_TO_REFIT
        refit = setup.valid is None and (is_cheap if given.refit is None else given.refit)
        settings = dataclasses.replace(given, text=text, label=label, refit=refit)
        before = earlier._method if earlier else None
        method = _method_for(settings).start(settings, setup.training, labels, before)
        if earlier:
            carry_over(earlier.network, method.network)
        return cls(settings, labels, method)

    def batches(self, examples: Dataset, is_training: bool) -> Loader:
        settings, targets = self.settings, self._labels.targets(examples["labels"])
        encoded = self._method.encode(examples["texts"], settings.max_length)
        if is_training:
            self._truncated = encoded.truncated
        return encoded.batches(
            settings.batch_size, targets, shuffle=is_training, seed=settings.seed
        )

    def steps(self, batches: Loader) -> int:
        """A small file gets up to five times the usual epochs, and a huge one at least one."""
        epochs, (fewest, most) = self._method.epochs, self._method.step_limits
        fewest, most = min(fewest, 5 * epochs * len(batches)), max(most, len(batches))
        return count_steps(self.settings, len(batches), epochs, fewest, most)

    def objective(self, plan: Plan[Dataset]) -> Objective:
        settings, labels = self.settings, self._labels
        weights = labels.weights(settings.class_weights, plan.training["labels"])
        optimizer = self._method.optimizer(settings)
        objective = Objective(
            labels.loss(weights).to(settings.device),
            optimizer,
            LambdaLR(optimizer, rise_and_fall(plan.steps, _WARM_UP)),
            max_grad_norm=self._method.max_grad_norm,
            static=True,
        )
        if labels.several:
            return dataclasses.replace(objective, options={"count": len})
        # Those who weigh their classes care about the small ones.
        score = best_by("f1" if settings.class_weights else "accuracy", plan.validation)
        return dataclasses.replace(objective, metrics=[Accuracy(), F1()], best_by=score)

    def summary(self, plan: Plan[Dataset]) -> str:
        text, label = (", ".join(map(repr, x)) for x in (self.settings.text, self.settings.label))
        held_out = f"{len(plan.validation):,}" if plan.validation else "none"
        return (
            f"{len(plan.training):,} examples to learn from ({self._truncated:,} truncated), "
            f"{held_out} held out; text from {text}; {len(self.classes):,} classes from {label}; "
            f"{self._method.summary}; {count_weights(self.network):,} weights"
        )

    @property
    def refits(self) -> bool:
        return bool(self.settings.refit)

    def score(self, examples: Dataset, settings: Settings) -> Scores:
        """A label that the model lacks is an error in every score but the loss, which omits it."""
        _require_threshold(settings, self.settings, self._labels)
        encoded = self._method.encode(examples["texts"], settings.max_length)
        labels, logits, true = self._labels, self._logits(encoded), examples["labels"]
        predicted = [labels.choose(x, settings.threshold) for x in labels.probabilities(logits)]
        return {
            "loss": float(labels.loss()(logits, tensor(labels.targets(true)))),
            **score_classes(predicted, true, micro=labels.several),
            "examples": len(true),
            "truncated": encoded.truncated,
            "unseen": sum(len(labels.numbers(row)) < len(row) for row in true),
        }

    def answer(self, inputs: Iterable[str | Texts], settings: Settings) -> list[Answer]:
        rows = [(x,) if isinstance(x, str) else x for x in inputs]
        count = len(self.settings.text)
        for number, row in enumerate(rows, 1):
            are_texts = isinstance(row, tuple | list) and all(isinstance(x, str) for x in row)
            if not are_texts or len(row) != count:
                wanted = "a text" if count == 1 else f"{count} texts"
                raise ValueError(f"example {number} must be {wanted}, not {row!r:.80}")
        return self._answers(rows, settings)

    def answer_files(self, files: Files, settings: Settings) -> Predictions:
        read = _read_like(files, settings, self.settings, self.classes, need_labels=False)
        answers = self._answers(read.examples["texts"], settings)
        separator = settings.separator or "\t"
        lines = [separator.join(x["labels"]) if "labels" in x else x["label"] for x in answers]
        return Predictions(read.inputs, answers, lines)

    def _answers(self, examples: Sequence[Texts], settings: Settings) -> list[Answer]:
        _require_threshold(settings, self.settings, self._labels)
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

    def _logits(self, encoded: Encoded) -> Tensor:
        return tensor(self._predictor(encoded.batches(self.settings.batch_size)))

    def interface(self) -> Interface:
        columns = self.settings.text
        fields: dict[str, Any] = {}
        if self._labels.several:
            threshold = Annotated[float, Field(ge=0, lt=1)]
            fields["options"] = {"threshold": (threshold, self.settings.threshold)}
        if len(columns) > 1:
            about = Field(description=f"In this order: {', '.join(columns)}")
            fields |= {
                "input": Annotated[list_of(Text, least=len(columns)), about],
                "sample": lambda n: [sample_text(n + k * (n - 1)) for k in range(len(columns))],
                "form": [Control(name, "text") for name in columns],
                "packing": "list",
            }
        return text_interface(SeveralLabels if self._labels.several else Labelled, **fields)

    def example(self) -> Example:
        forms = self._method.input_forms(len(self.settings.text))
        return Example.of(self.network, forms, ["logits"])

    def _note(self) -> dict[str, Any]:
        if not isinstance(self._method, Bag):
            return super()._note()
        return super()._note() | {"keys": self._method.network.keys.tolist()}

    def describe(self) -> dict[str, Any]:
        labels = self._labels
        described = {"classes": labels.classes, "several": labels.several}
        return described | {"optional": labels.optional} | self._method.describe()

    @classmethod
    def rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        labels = Labels(tuple(metadata["classes"]), metadata["several"], metadata["optional"])
        method = _method_for(settings).rebuild(settings, len(labels.classes), metadata)
        return cls(settings, labels, method)


train = train_function(TextClassifier)


def _method_for(settings: Settings) -> type[Method]:
    if settings.model == "bow":
        return Bag
    return Embedded if settings.model in SUMMARIES else FineTuned


def _read_like(
    files: Files,
    settings: Settings,
    trained: Settings,
    classes: Sequence[str],
    need_labels: bool = True,
) -> labelled.Labelled:
    """Read as `settings` say, and otherwise by any columns and classes that a model has known."""
    read = labelled.read_with_roles(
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


def _require_threshold(settings: Settings, before: Settings, labels: Labels) -> None:
    """With one label an example, a new threshold would be ignored."""
    if not labels.several and settings.threshold != before.threshold:
        raise ValueError(
            "the setting threshold is for examples with several labels; these get their likeliest "
            "class, so compare the probabilities with your threshold"
        )


def _require_fitting(examples: Dataset, labels: Labels) -> None:
    for position, row in enumerate(() if labels.several else examples["labels"]):
        if len(row) != 1:
            raise ValueError(
                f"{examples.where(position)} has {len(row)} labels, but the model learnt from "
                "examples that have one each"
            )


def _refuse_idle(
    given: Settings, labels: Labels, earlier: TextClassifier | None, has_valid: bool
) -> None:
    """Refuse the settings that would have no effect on this run."""
    _require_threshold(given, earlier.settings if earlier else Settings(), labels)
    if given.refit and has_valid:
        given.refuse("refit", "has no use with --valid, whose files are never trained on")
    if given.vectors and not earlier:
        given.refuse("embedding", "has no use with vectors, whose width the embeddings take")
    if given.model not in NETWORKS:
        given.refuse("max_vocabulary", "is not for a pretrained encoder, which has its own")


def _require_classes(examples: Dataset, labels: Labels, columns: tuple[str, ...]) -> None:
    """Refuse what is most likely the wrong column."""
    count, where = len(labels.classes), f"{examples.where(0)}, column {columns[0]!r}"
    if count < (1 if labels.several else 2):
        found = f"the label {labels.classes[0]!r}" if count else "no label"
        raise ValueError(f"{where}: every example has {found}; a classifier needs two classes")
    present = len({label for row in examples["labels"] for label in row})
    if not labels.several and present > max(0.9 * len(examples), 20):
        raise ValueError(
            f"{where}: {len(examples):,} examples have {present:,} different labels, too many to "
            "learn; name the right column with --label"
        )
