"""A table's columns: finding one by name, its type, and its values as numbers or times."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sampan.data.dataset import Dataset
from sampan.data.tables.cells import (
    DECIMAL_COMMA,
    DECIMAL_POINT,
    Notation,
    as_moment,
    find_date,
    is_figure,
    is_like_a_time,
    is_missing,
    plain_name,
    stripped,
)
from sampan.data.tables.dialect import column_names
from sampan.ir.node import Array

ColumnType: TypeAlias = Literal["empty", "number", "date", "category", "identifier", "text"]

_SAMPLE = 2000  # cells, at most, that a type is told from
_MOST_LISTED = 50  # columns, in a message
_TOTAL = re.compile(r"(grand )?total|sum|gesamt|合计|总计", re.IGNORECASE)
_UNEVEN = 1.5  # the longest step over the shortest; months differ by a ninth

_typed: WeakKeyDictionary[Dataset, dict[str, Column]] = WeakKeyDictionary()  # datasets never change


class Column(NamedTuple):
    """What a column holds.

    Its type is that of most cells; any others are mistakes, which reading it will point out. Words
    are a category if they recur, and otherwise text if they make phrases, or else identifiers.
    """

    name: str
    type: ColumnType
    sample: list[str]  # filled cells from all over it, since files are often sorted by class
    is_filled: bool  # in most rows


def typed(table: Dataset, name: str) -> Column:
    """A column is examined once, when it is first asked for."""
    columns = _typed.setdefault(table, {})
    if name not in columns:
        filled = list(filter(None, map(stripped, table[name])))
        known = _sample([cell for cell in filled if not is_missing(cell)] or filled)
        columns[name] = Column(name, _type_of(known), _sample(filled), 2 * len(filled) > len(table))
    return columns[name]


def varies(cells: Sequence[str]) -> bool:
    return len(set(cells)) > len(cells) / 2


def has_phrases(cells: Sequence[str]) -> bool:
    """Chinese and its like have no spaces to go by."""
    phrases = sum(" " in cell or max(cell) >= "\u0e00" for cell in cells)
    return phrases > len(cells) / 2


def find_column(dataset: Dataset, name: str | int) -> str:
    """The field that is meant by a name, in any letter case, or by a number from 1."""
    name = str(name)
    found = matching_columns(dataset, name)
    if len(found) == 1:
        return found[0]
    if found:
        numbers = " or ".join(str(dataset.names.index(each) + 1) for each in found)
        raise ValueError(
            f"{file_of(dataset)} has {len(found)} columns called {name!r}; "
            f"choose one by its number, {numbers}"
        )
    raise ValueError(f"{file_of(dataset)} has no column {name!r}; {list_columns(dataset)}")


def matching_columns(dataset: Dataset, name: str) -> list[str]:
    names = dataset.names
    if name in names:
        return [name]
    if name.isdecimal():
        return names[int(name) - 1 : int(name)] if int(name) else []
    return [
        each
        for number, each in enumerate(names, 1)
        if plain_name(each.removesuffix(f" ({number})")) == plain_name(name)
    ]


def has_header(dataset: Dataset) -> bool:
    return dataset.names != column_names([""] * len(dataset.names))


def list_columns(dataset: Dataset) -> str:
    names, others = dataset.names[:_MOST_LISTED], len(dataset.names) - _MOST_LISTED
    more = f" and {others:,} more" if others > 0 else ""
    if has_header(dataset) or not len(dataset):
        return f"its columns are {', '.join(map(repr, names))}{more}"
    cells = ", ".join(f"{name} ({str(dataset[name][0])[:30]!r})" for name in names)
    return f"it has no header, so its columns go by number: {cells}{more}"


def file_of(dataset: Dataset) -> str:
    path, found, _ = dataset.where(0).rpartition(", line ")
    return path if found else "the dataset"


def numbers(dataset: Dataset, name: str | int) -> NDArray[np.float64]:
    """A column as finite numbers. All its cells must share one notation."""
    column = find_column(dataset, name)
    values = _parse_numbers(dataset, column)
    if len(values) > 2 and math.isclose(values[-1], values[:-1].sum(), rel_tol=1e-3):
        words = [x for x in map(stripped, dataset[-1].values()) if _TOTAL.match(x)]
        if words:
            warnings.warn(
                f"{dataset.where(len(values) - 1)} ({words[0]!r}) is read as data; "
                "if it holds totals, remove it",
                stacklevel=2,
            )
    return values


def read_times(table: Dataset, name: str, day_first: bool | None = None) -> Array:
    """A column by `as_moment`. Unless `day_first` is given, the whole column decides that."""

    def read(day_first: bool) -> Array:
        cells = table.map(functools.partial(as_moment, day_first=day_first), name)[name]
        return np.array(cells, np.float64)

    dates = (find_date(str(cell).strip()) for cell in table[name])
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


def _sample(cells: list[str]) -> list[str]:
    return cells[:: len(cells) // _SAMPLE + 1]


def _type_of(cells: Sequence[str]) -> ColumnType:
    if not cells:
        return "empty"
    if 2 * sum(map(is_like_a_time, cells)) > len(cells):
        return "date"
    if 2 * sum(map(is_figure, cells)) > len(cells):
        return "number"
    if not varies(cells):
        return "category"
    return "text" if has_phrases(cells) else "identifier"


def _parse_numbers(dataset: Dataset, column: str) -> NDArray[np.float64]:
    cells = list(map(stripped, dataset[column]))
    point = _values(cells, DECIMAL_POINT)
    has_commas = any("," in cell for cell in cells)
    if np.isfinite(point).all() and not has_commas and not _has_decimal_commas(dataset):
        return point
    comma = _values(cells, DECIMAL_COMMA)
    fitting = [values for values in (point, comma) if np.isfinite(values).all()]
    if len(fitting) == 1 or (fitting and np.array_equal(point, comma)):
        return fitting[0]

    if fitting:
        at = int(np.argmax(point != comma))
        fault = (
            f"{cells[at]!r} may be {point[at]:.15g} or {comma[at]:.15g}; "
            "save the file with decimal points and without thousands separators"
        )
    elif (neither := ~np.isfinite(point) & ~np.isfinite(comma)).any():
        at = int(np.argmax(neither))
        fault = f"{cells[at][:40]!r} is not a number" if cells[at] else "the cell is empty"
    else:
        other, at = sorted(int(np.argmin(np.isfinite(values))) for values in (point, comma))
        fault = f"{cells[at]!r} and the earlier {cells[other]!r} have different decimal marks"
    raise ValueError(f"{dataset.where(at)}, column {column!r}: {fault}")


def _values(cells: Sequence[str], notation: Notation) -> NDArray[np.float64]:
    return np.array(list(map(notation.value, cells)))


def _has_decimal_commas(dataset: Dataset) -> bool:
    """Whether some column shows the table to be of the kind where 1.234 can mean 1234."""
    tops = (list(map(stripped, dataset[name][:100])) for name in dataset.names)
    return any(
        np.isfinite(_values(top, DECIMAL_COMMA)).all()
        and np.isnan(_values(top, DECIMAL_POINT)).any()
        for top in tops
    )


def _is_even(times: Array) -> bool:
    steps = np.diff(np.unique(times))
    return bool(len(steps) > 1 and steps.max() <= _UNEVEN * steps.min())
