"""The rows of some files as separate series, each in the order of time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sampan.data import Dataset, read_table
from sampan.data.dates import is_number, read_times
from sampan.data.files import Files, paths_of
from sampan.data.table import find_column, join_tables, matching_columns
from sampan.ir.node import Array
from sampan.tasks.series.ordering import Ordering
from sampan.tasks.series.settings import Settings
from sampan.tasks.series.times import TIME_NAMES, is_doubtful, time_columns


@dataclass(frozen=True)
class Timeline:
    """The series lie end to end in `rows`. Each array has an entry for each of those rows."""

    table: Dataset  # as it was written
    rows: Dataset
    source: Array  # its position in `table`
    first: Array  # where its series begins
    end: Array  # and ends
    time: list[str]  # the columns that say when
    order: list[str]  # those of them that the rows are sorted by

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
            doubtful = [name for name in time if is_doubtful(table, name)]
        else:
            time, doubtful = [find_column(table, name) for name in settings.time], []

        keys: list[list[Any]] = [
            np.repeat(np.arange(len(tables)), [len(each) for each in tables]).tolist()
        ]
        keys += [list(map(str, table[find_column(table, name)])) for name in group]
        series: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for position, key in enumerate(zip(*keys, strict=True)):
            series[key].append(position)
        rows = [np.array(positions) for positions in series.values()]
        ordering = Ordering.find(table, rows, time, doubtful, settings.day_first)
        if settings.time is None:
            ordering.require_evident(table, rows)
        return Timeline.of(table, ordering.sorted(table, rows), ordering.time, list(ordering.keys))

    @staticmethod
    def of(
        table: Dataset, series: list[Array], time: Sequence[str] = (), order: Sequence[str] = ()
    ) -> Timeline:
        """From the positions in `table` of each series' rows."""
        source, lengths = np.concatenate(series), [len(each) for each in series]
        end = np.repeat(np.cumsum(lengths), lengths)
        first = end - np.repeat(lengths, lengths)
        return Timeline(table, table[source], source, first, end, list(time), list(order))

    def __len__(self) -> int:
        return len(self.source)

    @property
    def age(self) -> Array:
        """How many rows of its series come before each row."""
        return np.arange(len(self)) - self.first

    def last(self, share: float) -> Array:
        """Which rows are among the last `share` of their series."""
        length = self.end - self.first
        return np.asarray(self.age >= length - np.round(length * share))

    def since(self, settings: Settings) -> Array:
        """Which rows are not before `since`: a time, or without times a row's number from 1."""
        if (start := settings.since) is None:
            return np.ones(len(self), bool)
        cells = self.rows[self.time[0]] if self.time else (self.age + 1).tolist()
        if is_number(start) != is_number(cells[0]):
            raise ValueError(
                f"since must be written as the times are, like {cells[0]}, not {start}"
            )
        column = self.rows.with_fields(since=cells).select("since")
        # Read with the others, which tell whether its day comes first.
        column = Dataset.concatenate([column, Dataset({"since": [start]})])
        times = read_times(column, "since", settings.day_first)
        return np.asarray(times[:-1] >= times[-1])


def _is_used(table: Dataset, column: str, settings: Settings) -> bool:
    """Whether a setting gives another role to a column, such as a measured "time"."""
    named = [*settings.label, *(settings.inputs or ()), settings.group or ""]
    return any(column in matching_columns(table, name) for name in named)
