"""A model's answers for some files, and the ways to write them down."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sampan.data import Dataset
from sampan.formats.outputs import write_atomically
from sampan.ir.node import Array

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Predictions:
    """What `predict_files` returns, with an entry for each example in the order of the files.

    `inputs` are the files' own columns, `outputs` the answers as `predict` gives them, and `lines`
    each answer in brief. `array` has the answers where they are numbers of one shape.
    """

    inputs: Dataset
    outputs: Sequence[Mapping[str, Any]]
    lines: Sequence[str]
    table: Sequence[Mapping[str, Any]] | None = None  # for a spreadsheet, if not the `outputs`
    array: Array | None = None

    def json_lines(self) -> Iterator[str]:
        """Each of the `outputs` as one line of JSON."""
        return (to_json(output) for output in self.outputs)

    def write_csv(self, path: str | Path) -> None:
        """The input's columns and then the outputs, for a spreadsheet.

        A mapping takes a column for each key. The byte-order mark tells a spreadsheet that the file
        is UTF-8, and text that it would run as a formula gets an apostrophe in front.
        """
        rows = [dict(_flattened(output)) for output in self.table or self.outputs]
        names = list(dict.fromkeys(name for row in rows for name in row))
        header = self.inputs.names
        for name in names:
            while name.casefold() in map(str.casefold, header):
                name = f"predicted_{name}"
            header.append(name)
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(_cell, header))
        columns = [self.inputs[name] for name in self.inputs.names]
        columns += [[row.get(name) for row in rows] for name in names]
        writer.writerows(zip(*map(_cells, columns), strict=True))
        write_atomically(Path(path), text.getvalue().encode("utf-8-sig"))

    def write_npy(self, path: str | Path) -> None:
        """The `array`, with a row for each example."""
        if self.array is None:
            raise ValueError(
                "only the features of images, or a network's outputs of one shape, can be written "
                "as .npy; use .csv"
            )
        content = io.BytesIO()
        np.save(content, self.array)
        write_atomically(Path(path), content.getvalue())


def to_json(value: Any) -> str:
    """One line, with null for a number that is not finite, which JSON lacks."""
    return json.dumps(_finite(value), ensure_ascii=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flattened(output: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in output.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}_{key}", x) for key, x in value.items())
        else:
            yield name, value


def _cells(column: Sequence[Any]) -> Iterator[Any]:
    """A column's lists are words with spaces between, if all can be read back so, or else JSON."""
    items = (item for value in column if isinstance(value, list | tuple) for item in value)
    are_words = all(isinstance(item, str) and item.split() == [item] for item in items)
    for value in column:
        if isinstance(value, list | tuple) and are_words:
            yield _cell(" ".join(value))
        else:
            yield _cell(to_json(value) if isinstance(value, list | tuple | Mapping) else value)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value
