"""What a cell spells: a name, a number in either notation, a date or a time, or nothing."""

from __future__ import annotations

import contextlib
import json
import math
import re
from datetime import UTC, date, datetime
from typing import Any

from sampan.data.files import normalized

NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")

_GAPS = " '\u00a0\u2009\u2019\u202f"  # which group thousands in either notation
_FIGURES = re.compile(r"[-+\u2212$€£(]?[.,]?\d[-+\d.,:/'%$€£)eETZ\s]*")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}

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
        "{Y}M{m}",  # as offices of statistics do
        "{Y}[- ]?Q(?P<quarter>[1-4])",
        "Q(?P<quarter>[1-4])[-/ ]?{Y}",
        r"{Y}-?W(?P<week>\d\d?)",
    )
]
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", re.IGNORECASE)
_CLOCK_BEFORE_YEAR = re.compile(r"^([A-Za-z]{3}) +(\d\d?) (\d\d?:.+) (\d{4})$")  # as C writes it
_TWELVE_HOURS = re.compile(r"(1[0-2]|0?[1-9])(:[\d:.]+)? ?([ap])\.?m\.?", re.IGNORECASE)
_GREENWICH = re.compile(r" ?(UTC|GMT)$")
_LIKE_A_TIME = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}\b|\d{4}[-/年]\d\d?(?!\d)|\d\d?:\d\d")
_FIRST_SHORT_YEAR = 1969  # of the hundred that two digits stand for, as in POSIX


class Notation:
    """A way to write a `NUMBER`: with this decimal mark, and perhaps its thousands grouped."""

    def __init__(self, decimal: str, thousands: str) -> None:
        self._grouped = re.compile(
            rf"[-+\u2212]?[1-9]\d{{0,2}}(?:[{thousands}{_GAPS}]\d{{3}})++(?!\d)"
        )
        self._ungrouped = str.maketrans("", "", thousands + _GAPS)
        self._plain = str.maketrans(f"{decimal}{thousands}\u2212", ".,-")

    def value(self, cell: str) -> float:
        """NaN, if the cell is not a number in this notation."""
        if whole := self._grouped.match(cell):
            cell = whole[0].translate(self._ungrouped) + cell[whole.end() :]
        cell = cell.translate(self._plain)
        return float(cell) if NUMBER.fullmatch(cell) else math.nan


DECIMAL_POINT, DECIMAL_COMMA = Notation(".", ","), Notation(",", ".")


def plain_name(name: str) -> str:
    """A column's name without what people vary: letter case, and the gaps between words."""
    return re.sub(r"[\s_\ufeff-]+", "", normalized("NFKC", name)).casefold()


def as_text(value: Any) -> str:
    """A cell or a JSON value as text. A list is taken for tokens."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def stripped(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


def is_missing(cell: object) -> bool:
    """Whether a cell among numbers stands for one that is not known."""
    return str(cell).strip().casefold() in _MISSING


def is_number(cell: object) -> bool:
    return bool(NUMBER.fullmatch(str(cell).strip()))


def is_date(cell: object) -> bool:
    return not is_number(cell) and find_date(str(cell).strip()) is not None


def is_like_a_time(cell: str) -> bool:
    """Whether a cell seems to be a date or a time of day, even if `as_moment` cannot read it."""
    found = None if is_number(cell) else find_date(cell) or _LIKE_A_TIME.match(cell)
    if not found or not math.isnan(DECIMAL_COMMA.value(cell)):
        return False
    # "PM EST" may follow a date, but more words make it the beginning of a text.
    return sum(word[0].isalpha() for word in found.string[found.end() :].split()) <= 2


def is_figure(cell: str) -> bool:
    """Whether a cell is an amount, a date or a time, however it is written."""
    return bool(_FIGURES.fullmatch(cell.strip())) or is_like_a_time(cell.strip())


def as_moment(cell: object, day_first: bool = False) -> float:
    """A number as it is, and a date, a time of day or both in seconds."""
    text = str(cell).strip()
    if is_number(text):
        return float(text)
    found = find_date(text)
    clock = found.string[found.end() :].lstrip(" T,") if found else text
    clock = _GREENWICH.sub("", clock)
    if half := _TWELVE_HOURS.fullmatch(clock):
        clock = f"{int(half[1]) % 12 + 12 * (half[3].lower() == 'p')}{half[2] or ':00'}"
    if found or ":" in clock:
        with contextlib.suppress(ValueError):
            day = _day_of(found.groupdict(), day_first) if found else date(1970, 1, 1)
            moment = datetime.fromisoformat(f"{day} {re.sub(r'^(?=.:)', '0', clock or '00')}")
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(f"{text!r} is neither a number nor a time like 2024-12-31 23:59")


def find_date(text: str) -> re.Match[str] | None:
    """The date that a text begins with. It has "first" and "second" if either may be the day."""
    text = _CLOCK_BEFORE_YEAR.sub(r"\1 \2 \4 \3", _WEEKDAY.sub("", text))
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
