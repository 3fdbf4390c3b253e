"""The rows of some files as series in the order of time, and the columns to read and to learn."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from sampan.data import Dataset
from sampan.data.files import Files, paths_of
from sampan.data.tables.cells import is_date, is_missing, is_number, plain_name, stripped
from sampan.data.tables.columns import (
    file_of,
    find_column,
    matching_columns,
    numbers,
    read_times,
    typed,
)
from sampan.data.tables.reader import join_tables, read_tables
from sampan.data.tables.roles import Role, header_names, resolve
from sampan.ir.node import Array
from sampan.tasks.series.settings import Settings

_TIME_NAMES = (  # those that come first decide the order first
    *("timestamp", "datetime", "date", "ds", "日期", "period"),
    *("year", "年", "quarter", "month", "月", "week", "day", "日"),
    *("time", "时间", "hour", "minute", "second", "step", "t"),
)
_DOUBTFUL_NAMES = ("period", "step", "t")  # or those of measurements, such as a temperature
_NEVER_RECURRING = ("year", "年", "date", "日期", "ds")
_GAP = 1.5  # times the usual step; months differ by a ninth
_DAY = 86_400  # seconds; a larger time is a date

TIME = Role("time", "--set time=", [_TIME_NAMES], count=None, required=False)
GROUP = Role("group", "--set group=", required=False)
LABEL = Role("label", "--label ", [("label", "class", "target", "y")], "number", count=None)
INPUTS = Role("inputs", "--set inputs=", kind="number", count=None, required=False)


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
        chosen = vars(settings)
        names = header_names([TIME, GROUP, LABEL, INPUTS], chosen)
        tables = [read_tables(path, names, settings.encoding) for path in paths_of(files)]
        table = join_tables(tables)
        # A setting may give another role to a column, such as a measured "time".
        others = [*settings.label, *(settings.inputs or ()), *filter(None, [settings.group])]
        used = [column for name in others for column in matching_columns(table, name)]
        time: Sequence[str]
        time, group = resolve(table, [TIME, GROUP], chosen, taken=used).values()
        doubtful = []
        if settings.time is None:
            time = _with_dates(table, time, used)
            doubtful = [name for name in time if _is_doubtful(table, name)]

        keys: list[list[Any]] = [
            np.repeat(np.arange(len(tables)), [len(each) for each in tables]).tolist()
        ]
        keys += [list(map(str, table[name])) for name in group]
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


class Ordering(NamedTuple):
    time: list[str]  # the columns that say when
    keys: dict[str, Array]  # the values of those that the order needs, the coarsest first
    fault: ValueError | None  # why a column that it needs too cannot be read

    @staticmethod
    def find(
        table: Dataset,
        series: list[Array],
        names: Sequence[str],
        doubtful: Collection[str],
        day_first: bool | None,
    ) -> Ordering:
        """Each of `names` only breaks the ties that those before it leave.

        A `doubtful` one says when only if it runs one way: in each series, or among tied rows.
        """
        owners = np.empty(len(table), np.int64)
        for number, rows in enumerate(series):
            owners[rows] = number
        ties = owners  # equal for the rows that nothing has told apart yet
        time: list[str] = []
        keys: dict[str, Array] = {}
        fault = None
        for name in [*names, *doubtful]:  # a "period" may be coarser than a year, or finer
            if name in time:
                continue
            are_tied = _has_repeats(ties)
            try:
                values = read_times(table, name, day_first)
            except ValueError as error:
                # The file's order may be the reverse of that of the dates that can be read.
                if are_tied and 2 * sum(map(is_date, table[name])) > len(table):
                    raise
                if name not in doubtful:
                    time.append(name)
                    written = np.unique(list(map(str, table[name])), return_inverse=True)[1]
                    if _steps(written, ties).any():  # a weekday adds nothing to a date
                        fault = fault or error
                continue
            steps = _steps(values, ties if are_tied else owners)
            runs_one_way = (steps > 0).any() != (steps < 0).any()
            if name in doubtful and not runs_one_way:
                continue
            time.append(name)
            # Without the date, hours would mix the days up, unless they never start again.
            if are_tied and (not fault or (runs_one_way and steps.all())):
                keys[name] = values
                ties = np.unique(np.column_stack([ties, values]), axis=0, return_inverse=True)[1]
                ties = ties.ravel()
        return Ordering(time, keys, fault if _has_repeats(ties) else None)

    def require_evident(self, table: Dataset, series: list[Array]) -> None:
        """Refuse to sort by a column that leaps back, unless its rows are plainly shuffled.

        Hours start again at midnight and months in January, and a "time" may be a measurement.
        """
        for name, times in list(self.keys.items())[:1]:
            if times.max() > _DAY or plain_name(name) in _NEVER_RECURRING:
                return
            for rows in series:
                steps = np.diff(times[rows])
                steps *= -1 if np.sign(steps).sum() < 0 else 1  # the newest may be first
                leaps = np.flatnonzero(steps < -np.ptp(times[rows]) / 2)
                spacing = np.diff(np.unique(times[rows]))
                is_shuffled = (steps < 0).sum() > 1 and spacing.max() <= _GAP * spacing.min()
                if leaps.size and not is_shuffled:
                    raise ValueError(
                        f"{table.where(rows[leaps[0] + 1])}: {name!r} leaps back, so it may have "
                        "started again, or not say when; keep the file's order with --set time=, "
                        f"or sort the rows with --set time={','.join(self.keys)}"
                    )

    def sorted(self, table: Dataset, series: list[Array]) -> list[Array]:
        """Each series in the order of time, with a warning for whatever is irregular."""
        by = " and ".join(self.keys)
        if self.fault:
            tied = f" with the same {by}" if by else ""
            warnings.warn(
                f"{self.fault}, so the rows{tied} are taken to be in order, oldest first",
                stacklevel=2,
            )
        if not self.keys:
            return series
        times = np.array(list(self.keys.values()))  # (columns, rows)
        ordered = [rows[np.lexsort(times[::-1, rows])] for rows in series]
        before = np.concatenate([rows[:-1] for rows in ordered])
        after = np.concatenate([rows[1:] for rows in ordered])
        repeats = np.flatnonzero((times[:, after] == times[:, before]).all(0))
        if repeats.size and not self.fault:
            raise ValueError(
                f"{table.where(after[repeats[0]])} has the same {by} as "
                f"{table.where(before[repeats[0]])}; tell series apart with --set group=COLUMN, "
                "or keep the file's order with --set time="
            )
        if (backwards := after < before).any():
            place = table.where(before[backwards].min())
            warnings.warn(f"{place} is out of order; sorted the rows by {by}", stacklevel=2)
        clock = _as_duration(times[0])
        steps = clock[after] - clock[before]
        if len(times) == 1 and not self.fault and (gaps := steps > _GAP * np.median(steps)).any():
            warnings.warn(
                f"{table.where(after[gaps][0])} follows a gap in {by} ({gaps.sum():,} in all); "
                "rows count as evenly spaced, so add empty ones if that matters",
                stacklevel=2,
            )
        return ordered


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


def _with_dates(table: Dataset, named: Sequence[str], used: Collection[str]) -> list[str]:
    """Unless a usual name leaves no doubt, the first column of dates says when too."""
    if not all(_is_doubtful(table, name) for name in named):
        return list(named)
    dated = (name for name in table.names if name not in used and _holds_times(table, name))
    return [*islice(dated, 1), *named]


def _is_doubtful(table: Dataset, name: str) -> bool:
    return plain_name(name) in _DOUBTFUL_NAMES and not _holds_times(table, name)


def _holds_times(table: Dataset, name: str) -> bool:
    column = typed(table, name)
    return column.type == "date" and column.is_filled


def _as_duration(times: Array) -> Array:
    """Numbers whose differences measure time, which those of 20241231 and 202412 do not."""
    has_days = times.min() > 10**7
    months, days = np.divmod(times, 100) if has_days else (times, np.ones_like(times))
    years, months = np.divmod(months, 100)
    limits = (years, 1000, 2999), (months, 1, 12), (days, 1, 31)
    if not all(low <= part.min() and part.max() <= high for part, low, high in limits):
        return times
    firsts = ((years - 1970) * 12 + months - 1).astype(np.int64).astype("datetime64[M]")
    return np.asarray(firsts.astype("datetime64[D]").astype(np.int64) + days)


def _has_repeats(groups: Array) -> bool:
    return len(np.unique(groups)) < len(groups)


def _steps(values: Array, groups: Array) -> Array:
    """The changes from each row to the next of its group, in the order of the file."""
    rows = np.argsort(groups, kind="stable")
    return np.asarray(np.diff(values[rows])[np.diff(groups[rows]) == 0])
