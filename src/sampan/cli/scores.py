"""Scores as text."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from rich.cells import cell_len

from sampan.tasks.model import Scores


def score_lines(scores: Scores) -> Iterator[str]:
    """The numbers, a line each, and then the tables."""
    numbers = {name: x for name, x in scores.items() if not isinstance(x, Mapping)}
    width = max([10, *map(len, numbers)]) + 2
    yield from (f"{name:<{width}}{_number(value)}" for name, value in numbers.items())
    for name, table in scores.items():
        if name not in numbers and table:
            yield ""
            yield from _table_lines(name, table)


def _table_lines(name: str, table: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    rows = [[name, *next(iter(table.values()))]]
    rows += [[_label(key), *map(_number, row.values())] for key, row in table.items()]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        yield "  ".join([first + " " * (widths[0] - cell_len(first)), *cells])


def _label(text: str) -> str:
    """On one line, with a terminal's control characters as their escapes."""
    words = " ".join(text.split())
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) == "Cc" else x for x in words)


def _number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
