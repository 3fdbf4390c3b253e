"""A series model as its users meet it: a network with its columns and scaling, in one file."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from sampan.data import Dataset
from sampan.data.files import Files
from sampan.data.tables.columns import file_of, find_column
from sampan.ir.dtypes import float32
from sampan.ir.node import Array
from sampan.tasks.class_scores import require_distinct, score_classes
from sampan.tasks.example import Example
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.predictions import Predictions
from sampan.tasks.series.columns import features_of, read_classes, read_values
from sampan.tasks.series.examples import History
from sampan.tasks.series.scaling import Scaling
from sampan.tasks.series.scoring import forecast_names, score_forecasts
from sampan.tasks.series.settings import Settings
from sampan.tasks.series.timeline import Timeline
from sampan.training.trainer import StaticTrainer
from sampan.zoo.recurrent import Forecaster, SeriesNetwork

_ROWS_AT_ONCE = 256


class SeriesModel(TaskModel[Settings]):
    """Forecasts, or classifies, what follows the last of some rows.

    An example is the latest rows of one series, oldest first, as a dict of columns; a model that
    reads one column also takes a plain list. None and NaN are missing values. Its answer has each
    forecast under a name such as "sales+1", or a "label" and the "probabilities" by class.
    """

    task = "series"
    _settings_type = Settings

    def __init__(self, settings: Settings, scaling: Scaling, classes: Sequence[str]) -> None:
        features, targets = len(features_of(settings)), len(settings.label)
        if not (
            settings.window and settings.hidden and targets and bool(classes) == settings.classify
        ):
            raise ValueError("the settings lack a size or the labels, or disagree on classes")
        self.settings = settings
        self.classes = tuple(classes)
        self._scaling = scaling
        self._window = settings.window
        outputs = len(classes) or settings.horizon * targets
        network = SeriesNetwork(
            features, outputs, settings.hidden, settings.layers, settings.model, settings.dropout
        )
        shape = (settings.window, settings.horizon, targets)
        self.network = (network if classes else Forecaster(network, *shape)).eval()
        self._runner = StaticTrainer(self.network)

    def _predict(self, examples: Iterable[Any], settings: Settings) -> list[Answer]:
        self._require_columns(settings)
        names = features_of(settings)
        pasts = [_as_table(past, names[0], number) for number, past in enumerate(examples, 1)]
        if not pasts:
            return []
        table = Dataset(
            {x: [y for past in pasts for y in past[find_column(past, x)]] for x in names}
        )
        ends = np.cumsum([len(past) for past in pasts])
        timeline = Timeline.of(table, np.split(np.arange(len(table)), ends[:-1]))
        return self._answers(self._history(timeline, settings), ends - 1)

    def _require_columns(self, settings: Settings) -> None:
        """`settings` may have other names for the model's columns, but not more or fewer."""
        for role in ("label", "inputs"):
            given, own = getattr(settings, role) or (), getattr(self.settings, role) or ()
            if len(given) != len(own):
                columns = ", ".join(own) or "it has none"
                raise ValueError(f"{role} must name a column for each of the model's: {columns}")

    def _history(self, timeline: Timeline, settings: Settings) -> History:
        self._require_columns(settings)
        values = read_values(timeline.rows, features_of(settings))
        return History(timeline, values, self._scaling, self._window)

    def _examples(self, history: History, wanted: Array, settings: Settings) -> Dataset:
        """The "end" of each window whose "target" lies in `wanted` rows: values, or a class."""
        rows = history.timeline.rows
        if self.classes:
            labels = np.array(read_classes(rows, settings.label[0]), object)
            ends = np.flatnonzero(wanted & (labels != ""))
            return Dataset({"end": ends, "target": labels[ends]})
        return history.futures(wanted, settings.horizon, len(settings.label))

    def _lacks_examples(self, history: History, purpose: str) -> ValueError:
        need = "a label" if self.classes else f"a value and {self._window} rows before it"
        return ValueError(f"{file_of(history.timeline.table)} has no row {purpose} with {need}")

    def _outputs(self, history: History, ends: Array) -> Array:
        """Probabilities (rows, classes), or forecasts (rows, horizon, labels) in their units."""
        outputs = self._runner.predict(history.batches(Dataset({"end": ends}), _ROWS_AT_ONCE))
        raw = np.concatenate([x.numpy() for x in outputs], dtype=np.float64)
        if isinstance(self.network, Forecaster):
            return self._scaling.undone(raw, self.network.spread.numpy())
        return np.asarray(np.exp(raw - np.logaddexp.reduce(raw, 1, keepdims=True)))

    def _answers(self, history: History, ends: Array) -> list[Answer]:
        names = self.classes or forecast_names(self.settings.label, self.settings.horizon)
        rows = self._outputs(history, ends).reshape(len(ends), -1).tolist()
        named = [dict(zip(names, row, strict=True)) for row in rows]
        if self.classes:
            return [{"label": max(x, key=x.__getitem__), "probabilities": x} for x in named]
        return named

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        history = self._history(Timeline.read(files, settings), settings)
        return self._scores(history, history.timeline.since(settings), settings)

    def _scores(self, history: History, wanted: Array, settings: Settings) -> Scores:
        examples = self._examples(history, wanted, settings)
        if not len(examples):
            raise self._lacks_examples(history, "to score")
        ends, true = np.asarray(examples["end"]), np.asarray(examples["target"])
        outputs = self._outputs(history, ends)
        if self.classes:
            predicted = [[self.classes[best]] for best in outputs.argmax(1)]
            scores, scored = score_classes(predicted, true[:, None].tolist()), len(ends)
        else:
            last = history.filled[ends, None, : len(settings.label)]
            names = forecast_names(settings.label, settings.horizon)
            scores = score_forecasts(outputs, last, true, names)
            example, step = np.nonzero(~np.isnan(true).all(2))
            scored = len(np.unique(ends[example] + step))
        missing = int(np.isnan(history.values[wanted]).sum())
        skipped = int(wanted.sum()) - scored
        return scores | {"examples": scored, "skipped": skipped, "missing": missing}

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        if settings.since is not None:
            raise ValueError("since is for training and evaluating; predict answers every row")
        timeline = Timeline.read(files, settings)
        history = self._history(timeline, settings)
        if missing := np.isnan(history.values).sum():
            print(f"{missing:,} missing values were filled in from earlier rows", file=sys.stderr)
        if young := np.count_nonzero(timeline.age < self._window - 1):
            print(f"{young:,} rows come before a full window of {self._window}", file=sys.stderr)
        answers = self._answers(history, np.argsort(timeline.source))
        lines = [
            answer["label"] if self.classes else "\t".join(f"{x:.8g}" for x in answer.values())
            for answer in answers
        ]
        return Predictions(timeline.table, answers, lines)

    def _example(self) -> Example:
        windows = float32, ("batch", self._window, len(features_of(self.settings)))
        output = "logits" if self.classes else "forecasts"
        return Example.of(self.network, {"windows": windows}, [output])

    def _note(self) -> dict[str, Any]:
        if not isinstance(self.network, Forecaster):
            return super()._note()
        return super()._note() | {"spread": self.network.spread.tolist()}

    def _describe(self) -> dict[str, Any]:
        scaling = {name: values.tolist() for name, values in self._scaling._asdict().items()}
        return {**scaling, "classes": self.classes}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        table = np.array([metadata[name] for name in Scaling._fields], np.float64)
        fits = table.shape == (3, len(features_of(settings))) and np.isfinite(table).all()
        if not (fits and (table[2] > 0).all()):
            raise ValueError("its scaling does not suit its columns")
        require_distinct(classes := metadata["classes"])
        return cls(settings, Scaling(table[0] > 0, *table[1:]), classes)


def _as_table(past: Any, only: str, number: int) -> Dataset:
    """A plain list is the column `only`."""
    if hasattr(past, "keys") or np.ndim(past) == 1:
        table = Dataset(dict(past) if hasattr(past, "keys") else {only: past})
        if len(table):
            return table
    raise ValueError(
        f"example {number} must be one row or more of a series, not {past!r:.80}; "
        "put a single series in brackets"
    )
