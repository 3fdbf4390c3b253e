"""The parameter files of PaddlePaddle before Fluid: alone, in a pass's directory, or merged."""

from __future__ import annotations

import itertools
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sampan.formats.protobuf import Schema
from sampan.formats.weights.binary import Arrays, Cursor, add, shaped
from sampan.ir.node import Array
from sampan.untrusted import quoted, resolved_inside

HEADERS = tuple(struct.pack("<iI", 0, width) for width in (4, 8))  # a version, a value's bytes
TEXT_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?0, *([48]), *(\d{1,18})[ \t,]*[\r\n]")
SPARSE_PARTS = ("values", "rows", "columns")

_SCHEMA = Schema(
    {
        "TrainerConfig": "1 model ModelConfig",
        "ModelConfig": "3 parameters ParameterConfig[]",
        "ParameterConfig": """1 name bytes, 2 size uint64, 9 dims uint64[], 14 is_sparse bool,
            15 format bytes""",
    }
)


def read_parameter(data: bytes, name: str) -> Arrays:
    """A flat array, since the file has no shape, or the `SPARSE_PARTS` of a matrix."""
    cursor = Cursor(data)
    values = _values(cursor, repr(name))
    if not cursor.left:
        return {name: values}
    indices = cursor.array("<i4", -(-cursor.left // 4), f"the indices of {name!r}")
    return _sparse(name, values, indices, ("csr", "csc"))


def read_directory(folder: Path) -> Arrays:
    """Every parameter file. The copy of the config and the like are passed over."""
    arrays: Arrays = {}
    for path in sorted(folder.iterdir()):
        if not path.is_file():
            continue
        if not resolved_inside(folder, path):
            raise ValueError(f"{path.name!r} is a link to a file outside the folder")
        with path.open("rb") as file:
            start = file.read(len(HEADERS[0]))
        # A parameter's default name shows that a file without the header is a damaged one.
        if start in HEADERS or re.fullmatch(r"_.*\.w(\d+|bias)", path.name):
            for name, array in read_parameter(path.read_bytes(), name_of(path)).items():
                add(arrays, name, array)
    if not arrays and (passes := sorted(folder.glob("pass-[0-9]*"))):
        raise ValueError(f"it holds passes; name one, such as {str(passes[-1])!r}")
    return arrays


def read_merged(data: bytes) -> Arrays:
    """What `paddle merge_model` writes: the config, which has the shapes, and each parameter."""
    cursor = Cursor(data)
    config = _SCHEMA.from_bytes("TrainerConfig", cursor.sized("the config"), "its config")
    arrays: Arrays = {}
    for parameter in config.model.parameters:
        name, dims = parameter.name.decode(errors="replace"), list(parameter.dims)
        what = quoted(name)
        values = _values(cursor, what)
        if parameter.is_sparse and len(dims) == 2:
            layout = "csc" if parameter.format == b"csc" else "csr"
            count = values.size + dims[layout == "csc"] + 1
            parts = _sparse(name, values, cursor.array("<i4", count, what), [layout])
        else:
            parts = {name: shaped(values, dims or [parameter.size], what)}
        for part, array in parts.items():
            add(arrays, part, array)
    if cursor.left:
        raise ValueError(f"it has {cursor.left:,} bytes more than its config's parameters take")
    return arrays


def read_text(data: bytes, name: str) -> Arrays:
    """An embedding: the header as a line of text, and then a line for each row."""
    header = TEXT_HEADER.match(data)
    assert header
    dtype, count = f"f{int(header[1])}", int(header[2])
    rows: list[Array] = []
    for number, line in enumerate(itertools.islice(data.splitlines(), 1, None), start=2):
        if not (line := line.strip(b" \t,")):
            continue
        try:
            with np.errstate(over="raise"):
                rows.append(np.array(line.split(b","), dtype))
        except (ValueError, FloatingPointError):
            raise ValueError(f"line {number} is not numbers with commas between them") from None
        if rows[-1].size != rows[0].size:
            raise ValueError(f"line {number} has {rows[-1].size} values, not {rows[0].size}")
    table = np.array(rows, dtype)
    if table.size != count:
        raise ValueError(f"its first line promises {count:,} values, but it has {table.size:,}")
    return {name: table}


def name_of(path: Path) -> str:
    return os.fsencode(path.name).decode(errors="replace")


def _values(cursor: Cursor, what: str) -> Array:
    version, width, count = cursor.numbers("iIQ", f"the header of {what}")
    if version != 0 or width not in (4, 8):
        raise ValueError(f"the header of {what} is corrupt, or not that of version 0")
    return cursor.array(f"<f{width}", count, what)


def _sparse(name: str, values: Array, indices: Array, layouts: Iterable[str]) -> Arrays:
    """Each value's row and column. `indices` are the rows and then the columns, and one of the
    two is compressed into the position at which each row, or column, starts."""
    readings = []
    for layout in layouts:
        cut = indices.size - values.size if layout == "csr" else values.size
        first, second = indices[:cut], indices[cut:]
        starts, minor = (first, second) if layout == "csr" else (second, first)
        if indices.size <= values.size or indices.min() < 0:
            break
        if starts[0] == 0 and starts[-1] == values.size and (np.diff(starts) >= 0).all():
            major = np.repeat(np.arange(starts.size - 1, dtype=np.int32), np.diff(starts))
            readings.append((major, minor) if layout == "csr" else (minor, major))
    if not readings:
        raise ValueError(f"what follows the values of {name!r} is not a sparse matrix's indices")
    if not np.array_equal(readings[0], readings[-1]):
        raise ValueError(
            f"{name!r} could be compressed by rows or by columns; "
            "give the output of `paddle merge_model`, which says which"
        )
    return {
        f"{name}.{part}": x for part, x in zip(SPARSE_PARTS, (values, *readings[0]), strict=True)
    }
