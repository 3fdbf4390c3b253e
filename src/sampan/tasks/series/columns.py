"""Which columns to read and to learn, and their values, some of which may be missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sampan.data import Dataset
from sampan.data.tables.cells import is_missing, stripped
from sampan.data.tables.columns import file_of, find_column, numbers, typed
from sampan.data.tables.roles import Role, resolve
from sampan.ir.node import Array
from sampan.tasks.series.settings import Settings
from sampan.tasks.series.timeline import GROUP, INPUTS, LABEL, Timeline


def with_columns(settings: Settings, timeline: Timeline) -> Settings:
    """With `label`, `inputs` and `classify` as the table suggests, unless they were given."""
    table, taken = timeline.table, list(timeline.time)

    def columns(role: Role, chosen: object = None) -> list[str]:
        """Each role is resolved alone, since a label's own past is an input too."""
        found = resolve(table, [role], {role.name: chosen}, taken=taken)
        return list(dict.fromkeys(found[role.name]))

    taken += columns(GROUP, settings.group)
    named = sorted(columns(replace(LABEL, kind=None, required=False)), key=table.names.index)
    numeric = columns(INPUTS)
    if len(numeric) > 1 and numeric[0] == table.names[0] and _counts_rows(timeline, numeric[0]):
        taken.append(numeric[0])

    role = replace(LABEL, kind=None) if settings.classify else LABEL
    label = columns(role, settings.label or named[:1])
    inputs = [name for name in columns(INPUTS, settings.inputs) if name not in label]
    classify = settings.classify
    if classify is None:
        classify = len(label) == 1 and typed(table, label[0]).type != "number"
    if classify and (len(label) > 1 or settings.horizon > 1):
        raise ValueError("classifying takes one --label column, and no horizon")
    if classify and not inputs:
        raise ValueError(f"{file_of(table)} has no column of numbers to tell {label[0]!r} from")
    return replace(settings, label=tuple(label), inputs=tuple(inputs), classify=classify)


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
    return list(map(stripped, rows[find_column(rows, name)]))


def _counts_rows(timeline: Timeline, name: str) -> bool:
    steps = np.diff(read_values(timeline.table, [name])[:, 0])
    return bool(np.count_nonzero(steps != 1) < len(np.unique(timeline.first)))
