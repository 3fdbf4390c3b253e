"""Which of the columns that may say when do so, and the order that they give the rows."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sampan.data import Dataset
from sampan.data.dates import is_date, read_times
from sampan.data.header import plain_name
from sampan.ir.node import Array
from sampan.tasks.series.times import as_duration

_GAP = 1.5  # times the usual step; months differ by a ninth
_DAY = 86_400  # seconds; a larger time is a date
_NEVER_RECURRING = ("year", "年", "date", "日期", "ds")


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
        clock = as_duration(times[0])
        steps = clock[after] - clock[before]
        if len(times) == 1 and not self.fault and (gaps := steps > _GAP * np.median(steps)).any():
            warnings.warn(
                f"{table.where(after[gaps][0])} follows a gap in {by} ({gaps.sum():,} in all); "
                "rows count as evenly spaced, so add empty ones if that matters",
                stacklevel=2,
            )
        return ordered


def _has_repeats(groups: Array) -> bool:
    return len(np.unique(groups)) < len(groups)


def _steps(values: Array, groups: Array) -> Array:
    """The changes from each row to the next of its group, in the order of the file."""
    rows = np.argsort(groups, kind="stable")
    return np.asarray(np.diff(values[rows])[np.diff(groups[rows]) == 0])
