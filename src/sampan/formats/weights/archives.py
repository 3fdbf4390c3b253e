"""Zip files, and the NumPy arrays in an .npz."""

from __future__ import annotations

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy

from sampan.formats.untrusted import quoted
from sampan.formats.weights.binary import Allowance, Arrays, Cursor, add, shaped, sizes


class Archive:
    """The members of a zip file. Nothing is written to disk, so their names can do no harm."""

    def __init__(self, file: IO[bytes], allowance: Allowance) -> None:
        self.allowance = allowance
        with _unzipping():
            self._zip = zipfile.ZipFile(file)
        self.names = self._zip.namelist()

    def read(self, name: str) -> bytes:
        try:
            member = self._zip.getinfo(name)
        except KeyError:
            raise ValueError(f"it lacks the member {quoted(name)}") from None
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # `zipfile` does not stop the other methods at the size that a member declares.
            raise ValueError(f"{quoted(name)} is compressed, but not with deflate; zip it again")
        self.allowance.spend(member.file_size)
        with _unzipping(), self._zip.open(member) as file:
            return file.read(member.file_size)


def read_npz(archive: Archive) -> Arrays:
    """Arrays of text, such as class names, are left out."""
    arrays: Arrays = {}
    for member in archive.names:
        name, data = member.removesuffix(".npy"), archive.read(member)
        what = quoted(name)
        shape, is_transposed, dtype, start = _npy_header(data, what)
        if dtype.kind in "SU":
            continue
        if dtype.kind not in "biuf":
            kind = "pickled objects" if dtype.hasobject else f"{dtype.name} values"
            raise ValueError(f"{what} holds {kind}; save only arrays of real numbers")
        flat = Cursor(data, start).array(dtype.str, math.prod(shape), what)
        add(arrays, name, shaped(flat, shape, what, is_transposed))
    return arrays


def _npy_header(data: bytes, what: str) -> tuple[tuple[int, ...], bool, np.dtype[np.generic], int]:
    file = io.BytesIO(data)
    try:
        # NumPy warns of headers that Python 2 wrote, and Python of odd ones.
        with warnings.catch_warnings(action="ignore"):
            is_first = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_transposed, dtype = read(file)
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError):
        raise ValueError(f"the header of {what} is corrupt") from None
    return sizes(shape, what), is_transposed, dtype, file.tell()


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        OSError,
        OverflowError,
    ) as error:
        raise ValueError(f"it is a truncated or corrupt zip file: {quoted(str(error))}") from None
