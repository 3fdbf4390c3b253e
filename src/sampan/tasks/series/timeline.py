"""The rows of some files as separate series, each in the order of time."""

from __future__ import annotations

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from sampan.data import Dataset, find_column, read_table
from sampan.data.table import join_tables, matching_columns
from sampan.data.text import Files, paths_of
from sampan.ir.node import Array
from sampan.tasks.series.settings import Settings
from sampan.tasks.series.times import (
    TIME_NAMES,
    as_duration,
    as_moment,
    is_number,
    read_times,
    time_columns,
)

_GAP = 1.5  # times the usual step; months differ by a ninth


@dataclass(frozen=True)
class Timeline:
    """The series lie end to end in `rows`. Each array has an entry for each of those rows."""

    table: Dataset  # as it was written
    rows: Dataset
    source: Array  # its position in `table`
    first: Array  # where its series begins
    end: Array  # and ends
    time: list[str]  # the columns that say when

    @staticmethod
    def read(files: Files, settings: Settings) -> Timeline:
        """Each file is a series, or with `group`, each value of that column in a file."""
        group = [settings.group] if settings.group else []
        expected = [
            *settings.label,
            *(settings.inputs or ()),
            *group,
            *(settings.time or TIME_NAMES),
        ]
        tables = [
            read_table(path, columns=expected, encoding=settings.encoding)
            for path in paths_of(files)
        ]
        table = join_tables(tables)
        if settings.time is None:
            time = [name for name in time_columns(table) if not _is_used(table, name, settings)]
        else:
            time = [find_column(table, name) for name in settings.time]

        keys: list[list[Any]] = [
            np.repeat(np.arange(len(tables)), [len(each) for each in tables]).tolist()
        ]
        keys += [list(map(str, table[find_column(table, name)])) for name in group]
        series: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for position, key in enumerate(zip(*keys, strict=True)):
            series[key].append(position)
        return Timeline.of(
            table, _in_order(table, list(map(np.array, series.values())), time), time
        )

    @staticmethod
    def of(table: Dataset, series: list[Array], time: list[str]) -> Timeline:
        """From the positions in `table` of each series' rows."""
        source, lengths = np.concatenate(series), [len(each) for each in series]
        end = np.repeat(np.cumsum(lengths), lengths)
        return Timeline(table, table[source], source, end - np.repeat(lengths, lengths), end, time)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def age(self) -> Array:
        """How many rows of its series come before each row."""
        return np.arange(len(self)) - self.first

    def last_tenth(self) -> Array:
        """Which rows are among the last tenth of their series."""
        length = self.end - self.first
        return np.asarray(self.age >= length - np.round(length / 10))

    def since(self, start: str | None) -> Array:
        """Which rows are not before `start`: a time, or without times a row's number from 1."""
        if start is None:
            return np.ones(len(self), bool)
        times = read_times(self.rows, self.time[0]) if self.time else self.age + 1
        example = self.rows[self.time[0]][0] if self.time else 1
        if is_number(start) != is_number(example):
            raise ValueError(f"since must be written as the times are, like {example}, not {start}")
        return np.asarray(times >= as_moment(start))


def _is_used(table: Dataset, column: str, settings: Settings) -> bool:
    """Whether a setting gives another role to a column, such as a measured "time"."""
    named = [*settings.label, *(settings.inputs or ()), settings.group or ""]
    return any(column in matching_columns(table, name) for name in named)


def _in_order(table: Dataset, series: list[Array], time: list[str]) -> list[Array]:
    """Each series sorted by time, with a warning for whatever is irregular."""
    if not time:
        return series
    try:
        times = np.array([read_times(table, name) for name in time])  # (columns, rows)
    except ValueError as error:
        warnings.warn(f"{error}, so the rows are taken to be in order, oldest first", stacklevel=2)
        return series
    ordered = [rows[np.lexsort(times[::-1, rows])] for rows in series]
    before = np.concatenate([rows[:-1] for rows in ordered])
    after = np.concatenate([rows[1:] for rows in ordered])
    if (repeats := np.flatnonzero((times[:, after] == times[:, before]).all(0))).size:
        raise ValueError(
            f"{table.where(after[repeats[0]])} has the same {' and '.join(time)} as "
            f"{table.where(before[repeats[0]])}; tell series apart with --set group=COLUMN, "
            "or keep the file's order with --set time="
        )
    if (backwards := after < before).any():
        place = table.where(before[backwards].min())
        warnings.warn(
            f"{place} is out of order; sorted the rows by {' and '.join(time)}", stacklevel=2
        )
    clock = as_duration(times[0])
    steps = clock[after] - clock[before]
    if len(time) == 1 and len(steps) and (gaps := steps > _GAP * np.median(steps)).any():
        warnings.warn(
            f"{table.where(after[gaps][0])} follows a gap in {time[0]} ({gaps.sum():,} in all); "
            "rows count as evenly spaced, so add empty ones if that matters",
            stacklevel=2,
        )
    return ordered
