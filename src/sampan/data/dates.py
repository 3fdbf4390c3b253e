"""Dates and times in their usual spellings, as numbers that rise with time."""

from __future__ import annotations

import contextlib
import functools
import re
from datetime import UTC, date, datetime

import numpy as np

from sampan.data.dataset import Dataset
from sampan.data.table import file_of
from sampan.ir.node import Array

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PARTS = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d{4}|\d\d)",
    "m": r"(?P<month>\d\d?)",
    "b": rf"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?",
    "d": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
}
_SPELLINGS = [
    re.compile(spelling.format(**_PARTS) + r"(?!\d)", re.IGNORECASE)
    for spelling in (
        "{Y}[-/.年]{m}(?:[-/.月]{d}日?|月)?",
        r"(?P<first>\d\d?)[-/.] ?(?P<second>\d\d?)[-/.] ?{y}",
        r"{d}\.?[-/ ]?{b},?[-/ ]?{y}",
        "{b}[-/ ]{d},?[-/ ]{y}",
        "{Y}[-/ ]{b}(?:[-/ ]{d})?",
        "{b},?[-/ ]?{Y}",
        "{b}-{y}",  # as a spreadsheet writes a month
        "{m}[-/]{Y}",
        "{Y}[- ]?Q(?P<quarter>[1-4])",
        "Q(?P<quarter>[1-4])[-/ ]?{Y}",
        r"{Y}-?W(?P<week>\d\d?)",
    )
]
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", re.IGNORECASE)
_TWELVE_HOURS = re.compile(r"(1[0-2]|0?[1-9])(:[\d:.]+)? ?([ap])\.?m\.?", re.IGNORECASE)
_FIRST_SHORT_YEAR = 1969  # of the hundred that two digits stand for, as in POSIX
_UNEVEN = 1.5  # the longest step over the shortest; months differ by a ninth


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip()))


def is_date(cell: object) -> bool:
    return not is_number(cell) and _find_date(str(cell).strip()) is not None


def read_times(table: Dataset, name: str, day_first: bool | None = None) -> Array:
    """A column by `as_moment`. Unless `day_first` is given, the whole column decides that."""

    def read(day_first: bool) -> Array:
        cells = table.map(functools.partial(as_moment, day_first=day_first), name)[name]
        return np.array(cells, np.float64)

    dates = (_find_date(str(cell).strip()) for cell in table[name])
    pairs = [(int(x["first"]), int(x["second"])) for x in dates if x and "first" in x.groupdict()]
    if day_first is not None or not pairs:
        return read(bool(day_first))
    shows_day_first, shows_month_first = (max(numbers) > 12 for numbers in zip(*pairs, strict=True))
    if shows_day_first and shows_month_first:
        raise ValueError(
            f"{file_of(table)}: of the dates in {name!r}, some have the day first and some the "
            "month; write them all in one way"
        )
    if shows_day_first or shows_month_first:
        return read(shows_day_first)
    readings = sorted([read(True), read(False)], key=_is_even, reverse=True)
    ranks = [np.unique(times, return_inverse=True)[1] for times in readings]
    if _is_even(readings[0]) != _is_even(readings[1]) or (ranks[0] == ranks[1]).all():
        return readings[0]
    position = int(np.flatnonzero(readings[0] != readings[1])[0])
    raise ValueError(
        f"{table.where(position)}: in {table[name][position]!r} either the day or the month may be "
        "first, and no other date tells; say which with --set day_first=true or false"
    )


def as_moment(cell: object, day_first: bool = False) -> float:
    """A number as it is, and a date, a time of day or both in seconds."""
    text = str(cell).strip()
    if is_number(text):
        return float(text)
    found = _find_date(text)
    clock = found.string[found.end() :].lstrip(" T,") if found else text
    if half := _TWELVE_HOURS.fullmatch(clock):
        clock = f"{int(half[1]) % 12 + 12 * (half[3].lower() == 'p')}{half[2] or ':00'}"
    if found or ":" in clock:
        with contextlib.suppress(ValueError):
            day = _day_of(found.groupdict(), day_first) if found else date(1970, 1, 1)
            moment = datetime.fromisoformat(f"{day} {re.sub(r'^(?=.:)', '0', clock or '00')}")
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(f"{text!r} is neither a number nor a time like 2024-12-31 23:59")


def _find_date(text: str) -> re.Match[str] | None:
    text = _WEEKDAY.sub("", text)
    return next(filter(None, (spelling.match(text) for spelling in _SPELLINGS)), None)


def _day_of(parts: dict[str, str], day_first: bool) -> date:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    if "week" in parts:
        return date.fromisocalendar(year, int(parts["week"]), 1)
    if "quarter" in parts:
        return date(year, 3 * int(parts["quarter"]) - 2, 1)
    if "first" in parts:
        day, month = (parts["first"], parts["second"])[:: 1 if day_first else -1]
    else:
        day, month = parts.get("day") or "1", parts["month"].lower()
    return date(year, _MONTHS.index(month) + 1 if month.isalpha() else int(month), int(day))


def _is_even(times: Array) -> bool:
    steps = np.diff(np.unique(times))
    return bool(len(steps) > 1 and steps.max() <= _UNEVEN * steps.min())
