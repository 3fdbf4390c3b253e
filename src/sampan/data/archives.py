"""Zip files, and NumPy's .npy and .npz files, from any source. Nothing is unpickled.

Errors give only the cause, and the caller adds the file's name.
"""

from __future__ import annotations

import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from numpy.lib import format as npy

from sampan.data.files import MAX_EXPANSION, most_unpacked
from sampan.ir.node import Array
from sampan.untrusted import escaped, quoted, within

_ZIP_FAULTS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, OverflowError
_HEADER_FAULTS = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    RecursionError,
    tokenize.TokenError,
)


class Archive:
    """The members of a zip file. Nothing is written to disk, so their names can do no harm.

    `reserve` is given each member's size before that is unpacked, and may refuse it. Without
    it, a member may not be vastly larger than its packed form.
    """

    def __init__(self, file: IO[bytes], reserve: Callable[[int], None] | None = None) -> None:
        self._reserve = reserve
        with _unzipping():
            self._zip = zipfile.ZipFile(file)
        self.names = self._zip.namelist()
        self.array_names = [x.removesuffix(".npy") for x in self.names if x.endswith(".npy")]

    def read(self, name: str) -> bytes:
        member = self._member(name)
        with _unzipping(), self._zip.open(member) as file:
            return file.read(member.file_size)

    def array(self, name: str) -> Array:
        """The array that `numpy.savez` was given under this name."""
        member = self._member(f"{name}.npy")
        with _unzipping(), self._zip.open(member) as file, within(f"array {quoted(name)}"):
            array = read_npy(file, member.file_size)
            file.read(member.file_size)  # the checksum is compared only at the member's end
            return array

    def _member(self, name: str) -> zipfile.ZipInfo:
        try:
            member = self._zip.getinfo(name)
        except KeyError:
            raise ValueError(f"it lacks the member {quoted(name)}") from None
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # `zipfile` does not stop the other methods at the size that a member declares.
            raise ValueError(f"{quoted(name)} is compressed, but not with deflate; zip it again")
        if self._reserve:
            self._reserve(member.file_size)
        elif member.file_size > most_unpacked(member.compress_size):
            raise ValueError(
                f"{quoted(name)} unpacks to over {MAX_EXPANSION} times its size; if you trust it, "
                "save it again with numpy.savez"
            )
        return member


def read_npy(file: IO[bytes], size: int) -> Array:
    """The array in an .npy file of `size` bytes."""
    # NumPy warns of headers that Python 2 wrote, and Python of odd ones.
    with warnings.catch_warnings(action="ignore"):
        try:
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except _HEADER_FAULTS:
            raise ValueError("its header is corrupt, or not that of a NumPy array") from None
        if dtype.hasobject:
            raise ValueError("it holds pickled objects; save it as numbers or strings")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > size:
            raise ValueError(f"its {size:,} bytes cannot hold the shape {quoted(shape)}")
        file.seek(0)
        try:
            return npy.read_array(file, allow_pickle=False)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"it is truncated or corrupt: {escaped(str(error))}") from None


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except _ZIP_FAULTS as error:
        raise ValueError(f"it is a truncated or corrupt zip file: {quoted(str(error))}") from None
