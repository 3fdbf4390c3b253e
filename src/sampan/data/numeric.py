"""Columns of numbers, written with decimal points or decimal commas."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sampan.data.dataset import Dataset
from sampan.data.table import find_column

_GAPS = " '\u00a0\u2009\u2019\u202f"  # which group thousands in either notation
_TOTAL = re.compile(r"(grand )?total|sum|gesamt|合计|总计", re.IGNORECASE)


class _Notation:
    def __init__(self, decimal: str, thousands: str) -> None:
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_GAPS}]\d{{3}})+)"
        self._pattern = re.compile(
            rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
        )
        self._plain = str.maketrans(f"{decimal}\u2212", ".-", thousands + _GAPS)

    def parse(self, cells: Sequence[str]) -> NDArray[np.float64]:
        """With NaN for a cell that is not a number in this notation."""
        fits, plain = self._pattern.fullmatch, self._plain
        return np.array([float(x.translate(plain)) if fits(x) else math.nan for x in cells])


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")


def numbers(dataset: Dataset, name: str | int) -> NDArray[np.float64]:
    """A column as finite numbers. All its cells must share one notation."""
    column = find_column(dataset, name)
    values = _parse(dataset, column)
    if len(values) > 2 and math.isclose(values[-1], values[:-1].sum(), rel_tol=1e-3):
        words = [x for x in _cells(list(dataset[-1].values())) if _TOTAL.match(x)]
        if words:
            warnings.warn(
                f"{dataset.where(len(values) - 1)} ({words[0]!r}) is read as data; "
                "if it holds totals, remove it",
                stacklevel=2,
            )
    return values


def _parse(dataset: Dataset, column: str) -> NDArray[np.float64]:
    cells = _cells(dataset[column])
    point = _POINT.parse(cells)
    has_commas = any("," in cell for cell in cells)
    if np.isfinite(point).all() and not has_commas and not _has_decimal_commas(dataset):
        return point
    comma = _COMMA.parse(cells)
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


def _cells(values: Sequence[object]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]


def _has_decimal_commas(dataset: Dataset) -> bool:
    """Whether some column shows the table to be of the kind where 1.234 can mean 1234."""
    tops = (_cells(dataset[name][:100]) for name in dataset.names)
    return any(
        np.isfinite(_COMMA.parse(top)).all() and np.isnan(_POINT.parse(top)).any() for top in tops
    )
