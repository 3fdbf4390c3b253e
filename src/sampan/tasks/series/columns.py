"""Which columns to read and to learn, and their values, some of which may be missing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from sampan.data import Dataset
from sampan.data.header import is_figure, is_missing, plain_name
from sampan.data.numeric import numbers
from sampan.data.table import file_of, find_column, list_columns
from sampan.ir.node import Array
from sampan.tasks.series.settings import Settings
from sampan.tasks.series.timeline import Timeline
from sampan.tasks.series.times import holds_times

_LABEL_NAMES = ("label", "class", "target", "y")


def with_columns(settings: Settings, timeline: Timeline) -> Settings:
    """With `label`, `inputs` and `classify` as the table suggests, unless they were given."""
    table = timeline.table
    group = [find_column(table, settings.group)] if settings.group else []
    others = [name for name in table.names if name not in [*timeline.time, *group]]
    numeric = [name for name in others if _holds_numbers(table, name)]
    if len(numeric) > 1 and numeric[0] == table.names[0] and _counts_rows(timeline, numeric[0]):
        del numeric[0]

    label = list(dict.fromkeys(find_column(table, name) for name in settings.label))
    label = label or [name for name in others if plain_name(name) in _LABEL_NAMES][:1]
    if not label and not settings.classify:
        label = numeric
    if not label:
        raise ValueError(
            f"{file_of(table)}: name the column to learn with --label; {list_columns(table)}"
        )
    classify = settings.classify
    if classify is None:
        classify = len(label) == 1 and not _holds_numbers(table, label[0])

    chosen = (
        numeric if settings.inputs is None else [find_column(table, x) for x in settings.inputs]
    )
    inputs = [name for name in dict.fromkeys(chosen) if name not in label]
    if classify and (len(label) > 1 or settings.horizon > 1):
        raise ValueError("classifying takes one --label column, and no horizon")
    if classify and not inputs:
        raise ValueError(f"{file_of(table)} has no column of numbers to tell {label[0]!r} from")
    return dataclasses.replace(
        settings, label=tuple(label), inputs=tuple(inputs), classify=classify
    )


def features_of(settings: Settings) -> tuple[str, ...]:
    """The columns that the network reads. Those that it forecasts come first."""
    return (*(() if settings.classify else settings.label), *(settings.inputs or ()))


def read_values(rows: Dataset, names: Sequence[str]) -> Array:
    """(rows, columns), with NaN for what is missing."""
    values = np.full((len(rows), len(names)), np.nan)
    for number, name in enumerate(names):
        column = find_column(rows, name)
        present = [k for k, cell in enumerate(rows[column]) if not is_missing(cell)]
        if present:
            values[present, number] = numbers(
                rows if len(present) == len(rows) else rows[present], column
            )
    return values


def read_classes(rows: Dataset, name: str) -> list[str]:
    """Only an empty cell is unlabelled: "none" may well be a class."""
    return ["" if cell is None else str(cell).strip() for cell in rows[find_column(rows, name)]]


def _holds_numbers(table: Dataset, name: str) -> bool:
    """Most of its cells do. The others are then mistakes, which reading it will point out."""
    cells = [str(cell) for cell in table[name] if not is_missing(cell)][:1000]
    return 2 * sum(map(is_figure, cells)) > len(cells) and not holds_times(table, name)


def _counts_rows(timeline: Timeline, name: str) -> bool:
    steps = np.diff(read_values(timeline.table, [name])[:, 0])
    return bool(np.count_nonzero(steps != 1) < len(np.unique(timeline.first)))
