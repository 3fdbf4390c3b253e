"""Columns that say when: finding them, and reading them as numbers that rise with time."""

from __future__ import annotations

import re
from datetime import UTC, datetime

import numpy as np

from sampan.data import Dataset
from sampan.data.header import plain_name
from sampan.ir.node import Array

# Those that come first decide the order first.
TIME_NAMES = (
    *("timestamp", "datetime", "date", "ds", "日期", "period"),
    *("year", "年", "quarter", "month", "月", "week", "day", "日"),
    *("time", "时间", "hour", "minute", "second", "step", "t"),
)
_DOUBTFUL_NAMES = ("period", "step", "t")  # or those of measurements, such as a temperature

_NUMBER = re.compile(r"[-+]?(\d++\.?\d*|\.\d+)([eE][-+]?\d+)?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年](\d\d?)(?:[-/.月](\d\d?)日?|月)?(?!\d)")
_LIKE_A_TIME = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}\b|\d{4}[-/年]\d\d?(?!\d)|\d\d?:\d\d")


def time_columns(table: Dataset) -> list[str]:
    """Those with a usual name, and unless one leaves no doubt, the first that holds times."""
    named = [name for usual in TIME_NAMES for name in table.names if plain_name(name) == usual]
    if not all(is_doubtful(table, name) for name in named):
        return named
    return [name for name in table.names if holds_times(table, name)][:1] + named


def is_doubtful(table: Dataset, name: str) -> bool:
    return plain_name(name) in _DOUBTFUL_NAMES and not holds_times(table, name)


def holds_times(table: Dataset, name: str) -> bool:
    cells = [str(cell).strip() for cell in table[name][:100]]
    return 2 * sum(bool(_LIKE_A_TIME.match(cell)) for cell in cells) > len(cells)


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip()))


def read_times(table: Dataset, name: str) -> Array:
    return np.array(table.map(as_moment, name)[name], np.float64)


def as_duration(times: Array) -> Array:
    """Numbers whose differences measure time, which those of 20241231 and 202412 do not."""
    has_days = times.min() > 10**7
    months, days = np.divmod(times, 100) if has_days else (times, np.ones_like(times))
    years, months = np.divmod(months, 100)
    limits = (years, 1000, 2999), (months, 1, 12), (days, 1, 31)
    if not all(low <= part.min() and part.max() <= high for part, low, high in limits):
        return times
    firsts = ((years - 1970) * 12 + months - 1).astype(np.int64).astype("datetime64[M]")
    return np.asarray(firsts.astype("datetime64[D]").astype(np.int64) + days)


def as_moment(cell: object) -> float:
    """A number as it is, and a date with the year first, or a time of day, in seconds."""
    text = str(cell).strip()
    if is_number(text):
        return float(text)
    if date := _YEAR_FIRST.match(text):
        year, month, day = map(int, date.groups("1"))
        iso, clock = f"{year:04}-{month:02}-{day:02}", text[date.end() :].lstrip(" T")
    else:
        iso, clock = "1970-01-01", text if ":" in text else "none"
    try:
        moment = datetime.fromisoformat(f"{iso} {re.sub(r'^(?=.:)', '0', clock or '00')}")
    except ValueError:
        raise ValueError(f"{text!r} is neither a number nor a time like 2024-12-31 23:59") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
