"""Columns that say when: finding them, and measuring time by them."""

from __future__ import annotations

import re

import numpy as np

from sampan.data import Dataset
from sampan.data.dates import is_date
from sampan.data.header import plain_name
from sampan.ir.node import Array

# Those that come first decide the order first.
TIME_NAMES = (
    *("timestamp", "datetime", "date", "ds", "日期", "period"),
    *("year", "年", "quarter", "month", "月", "week", "day", "日"),
    *("time", "时间", "hour", "minute", "second", "step", "t"),
)
_DOUBTFUL_NAMES = ("period", "step", "t")  # or those of measurements, such as a temperature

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
    return 2 * sum(bool(_LIKE_A_TIME.match(cell)) or is_date(cell) for cell in cells) > len(cells)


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
