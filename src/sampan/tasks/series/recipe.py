"""From tables of measurements to a trained forecaster or classifier."""

from __future__ import annotations

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sampan.core.functions import where
from sampan.core.random import manual_seed
from sampan.core.tensor import Tensor
from sampan.data import Dataset
from sampan.data.files import Files
from sampan.data.tables.columns import file_of
from sampan.ir.node import Array
from sampan.nn import functional as F
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.optim import AdamW
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks import run
from sampan.tasks.class_scores import in_natural_order
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.model import Scores
from sampan.tasks.series.autoregression import better_as_roots, fit_linear_part
from sampan.tasks.series.columns import features_of, read_classes, read_values, with_columns
from sampan.tasks.series.examples import History
from sampan.tasks.series.model import SeriesModel
from sampan.tasks.series.scaling import Scaling
from sampan.tasks.series.settings import Settings
from sampan.tasks.series.timeline import Timeline
from sampan.training.batches import Loss
from sampan.zoo.recurrent import Forecaster

_DEFAULT_WINDOW = 24
_DEFAULT_EPOCHS = 20
_AT_LEAST_STEPS = 300
_AT_MOST_STEPS = 10_000


class _Part(NamedTuple):
    """The rows to learn from, or to validate on, and the network's targets in them."""

    history: History
    rows: Array
    examples: Dataset


@run.recipe(SeriesModel)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[SeriesModel, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on the end of each series,
    which is then left out of training. With `resume`, a run that `out` holds is carried on.
    """
    settings, earlier = settings_and_earlier(SeriesModel, overrides)
    if settings.since:
        settings.refuse("held_out", "has no use with since")
    timeline = Timeline.read(files, settings)
    chosen = settings if earlier else with_columns(settings, timeline)
    split: dict[str, str] = {}
    if valid is None:
        valid_timeline = timeline
        if settings.since:
            held = timeline.since(settings)
        else:
            begun = run.data_begun_with(out, SeriesModel.task) if resume else {}
            held, split = _held_out(timeline, chosen, begun)
        learnt = ~held
    else:
        valid_timeline = Timeline.read(valid, settings)
        held, learnt = valid_timeline.since(settings), np.ones(len(timeline), bool)
    if not learnt.any():
        raise ValueError(f"{file_of(timeline.table)} has no rows before {settings.since}")

    manual_seed(settings.seed)
    model = _new_model(chosen, timeline, learnt, earlier)
    settings, network = model.settings, model.network
    history = model._history(timeline, settings)
    valid_history = history if valid is None else model._history(valid_timeline, settings)
    training = _part(model, history, learnt, "to learn from")
    validation = _part(model, valid_history, held, "to validate on")
    if earlier:
        carry_over(earlier.network, network)
    elif isinstance(network, Forecaster):
        fit_linear_part(network, history, training.examples)

    batches = history.batches(training.examples, settings.batch_size, True, settings.seed)
    steps = run.count_steps(
        settings, len(batches), _DEFAULT_EPOCHS, _AT_LEAST_STEPS, _AT_MOST_STEPS
    )
    optimizer = AdamW(network.to(settings.device).parameters(), weight_decay=settings.weight_decay)
    run.fit(
        model,
        optimizer,
        _forecast_loss(network) if isinstance(network, Forecaster) else F.cross_entropy,
        batches,
        valid_history.batches(validation.examples, settings.batch_size),
        out=out,
        resume=resume,
        steps=steps,
        static=True,
        summary=_summary(settings, training, validation),
        data={"training": _fingerprint(training), "validation": _fingerprint(validation), **split},
        scheduler=OneCycleLR(optimizer, settings.lr, steps),
        max_grad_norm=1.0,
    )
    return model, model._scores(valid_history, held, settings)


def _held_out(
    timeline: Timeline, settings: Settings, begun: dict[str, str]
) -> tuple[Array, dict[str, str]]:
    """The end of each series; or whole series, if each has one class and some class has several.

    A network can tell such a series by its looks, and would be right about its end whatever it
    had learnt of the class. The second result is for the run's `data`, which a resumed run has as
    `begun`: it must not validate on rows that it has learnt.
    """
    labels = read_classes(timeline.rows, settings.label[0]) if settings.classify else []
    pairs = sorted({pair for pair in zip(timeline.first.tolist(), labels, strict=False) if pair[1]})
    classes = dict(pairs)  # by each series' first row
    if not len(set(classes.values())) < len(classes) == len(pairs):
        return timeline.last(settings.held_out), {}
    if begun and "split" not in begun:
        warnings.warn(
            "this run began by holding out the end of each series, which flatters a classifier of "
            "whole series; for a fair score, train afresh, or evaluate it on other series",
            stacklevel=2,
        )
        return timeline.last(settings.held_out), {}
    series = Dataset({"first": classes.keys(), "class": classes.values()})
    _, held = series.split(settings.held_out, settings.seed, stratify="class")
    return np.isin(timeline.first, held["first"]), {"split": "whole series"}


def _new_model(
    settings: Settings, timeline: Timeline, learnt: Array, earlier: SeriesModel | None
) -> SeriesModel:
    """Only the `learnt` rows have a say in its scaling and its classes."""
    if earlier:
        earlier._require_columns(settings)
        scaling = earlier._scaling
    else:
        settings = _with_sizes(settings, timeline, int(learnt.sum()))
        scaling = _scaling(settings, timeline, learnt)
    if not settings.classify:
        return SeriesModel(settings, scaling, ())

    labels = np.array(read_classes(timeline.rows, settings.label[0]), object)[learnt]
    known = earlier.classes if earlier else ()
    classes = [*known, *in_natural_order(set(labels) - {"", *known})]
    if len(classes) < 2:
        raise ValueError(
            f"{file_of(timeline.table)}: {settings.label[0]!r} needs two classes or more in the "
            "rows to learn from; to keep the end of each series among those, give --valid"
        )
    return SeriesModel(settings, scaling, classes)


def _with_sizes(settings: Settings, timeline: Timeline, rows: int) -> Settings:
    """Short series get a short window, and few rows a network too small to learn them by heart."""
    usual_length = int(np.median(timeline.end - timeline.first))
    window = min(max(usual_length // 4, 1), _DEFAULT_WINDOW)
    hidden = min(max(2 ** round(math.log2(math.sqrt(rows) / 2)), 8), 64)
    return dataclasses.replace(
        settings, window=settings.window or window, hidden=settings.hidden or hidden
    )


def _scaling(settings: Settings, timeline: Timeline, learnt: Array) -> Scaling:
    features = features_of(settings)
    values = read_values(timeline.rows, features)
    plain = Scaling.of(values[learnt], features)
    if settings.classify:
        return plain
    history = History(timeline, values, plain, settings.window or 1)
    rooted = better_as_roots(history, history.futures(learnt, 1, len(settings.label)))
    return Scaling.of(values[learnt], features, rooted)


def _part(model: SeriesModel, history: History, rows: Array, purpose: str) -> _Part:
    examples = model._examples(history, rows, model.settings)
    if not len(examples):
        raise model._lacks_examples(history, purpose)
    if model.classes:
        numbers = {name: number for number, name in enumerate(model.classes)}
        target = np.array([numbers.get(name, IGNORE_INDEX) for name in examples["target"]])
        if (target == IGNORE_INDEX).all():
            raise ValueError(f"the rows {purpose} have none of the classes that are learnt")
    else:
        target = model._scaling.applied(np.asarray(examples["target"])).astype(np.float32)
    return _Part(history, rows, examples.with_fields(target=target))


def _forecast_loss(network: Forecaster) -> Loss:
    """The mean squared error over the known targets, in units of the linear part's error."""

    def loss(output: Tensor, target: Tensor) -> Tensor:
        is_known = ~target.isnan()
        errors = where(is_known, output - target, 0.0) / network.spread
        return errors.square().sum() / is_known.sum()

    return loss


def _fingerprint(part: _Part) -> str:
    """The values of all rows count, since any may lie in a window."""
    rows = Dataset({"values": part.history.values, "first": part.history.timeline.first})
    return f"{run.fingerprint(part.examples)}, from {run.fingerprint(rows)}"


def _summary(settings: Settings, training: _Part, validation: _Part) -> str:
    timeline, features = training.history.timeline, features_of(settings)
    aim = "classifying" if settings.classify else "forecasting"
    parts = [
        f"{training.rows.sum():,} rows of {len(np.unique(timeline.first)):,} series to learn from, "
        f"which give {len(training.examples):,} windows of {settings.window}",
        f"{validation.rows.sum():,} rows held out",
        f"{aim} {', '.join(settings.label)} from {', '.join(features)}",
        f"in the order of {', '.join(timeline.order) or 'the rows'}",
    ]
    used = {*features, *settings.label, *timeline.order, settings.group}
    if unused := [name for name in timeline.table.names if name not in used]:
        parts.append(f"not reading {', '.join(unused)}")
    if missing := np.isnan(training.history.values).sum():
        parts.append(f"{missing:,} values are missing")
    return "; ".join(parts)
