"""Decompressing, without letting a small file fill the memory."""

from __future__ import annotations

import gzip
import io
import zlib
from typing import IO, Any

MAX_EXPANSION = 100  # bytes that may be unpacked for each packed one,
MAX_FREE_BYTES = 64 << 20  # beyond these


def most_unpacked(packed_bytes: int) -> int:
    return MAX_EXPANSION * packed_bytes + MAX_FREE_BYTES


def unpacked(file: IO[bytes], name: str) -> IO[bytes]:
    """The contents of a gzip file. Reading them raises a ValueError if they are damaged or vast."""
    return io.BufferedReader(_Gunzipped(file, name), 1 << 16)


class _Gunzipped(io.RawIOBase):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._contents = gzip.GzipFile(fileobj=file, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._contents.readinto1(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self._name} is not a whole gzip file ({error})") from None
        # Against the part that has been read, so that a large file is refused as soon as a small.
        if self._file.seekable() and self._contents.tell() > most_unpacked(self._file.tell()):
            raise ValueError(
                f"{self._name} unpacks to over {MAX_EXPANSION} times its size; "
                "if you trust it, unpack it first"
            )
        return count
