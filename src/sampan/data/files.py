"""Opening data files (plain, gzipped or on standard input), and reading them as text.

Every reader starts here, so the limits that keep a file from filling the memory are here too.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

Files: TypeAlias = str | Path | Sequence[str | Path]

MAX_TEXT_BYTES = 2 << 30  # as examples, a file takes many times its size
MAX_LINE_BYTES = 16 << 20
MAX_LISTED_BYTES = 8 << 10  # in a line that names a file; a path has 4,096 at most
MAX_EXPANSION = 100  # bytes that may be unpacked for each packed one,
MAX_FREE_BYTES = 64 << 20  # beyond these
MAX_NESTING = 64  # of the values of JSON and TOML, since code recurses over them
TOO_DEEP = f"values are nested too deeply; the limit is {MAX_NESTING} levels"

_CHUNK = 1 << 20
_ADVICE = "name its encoding with --encoding"
_BYTE_ORDER_MARK = "\ufeff"
_WINDOWS_END = re.compile(r"\r\r?\n")  # a CSV writer may have doubled its CR
# Whatever decomposes into combining marks alone is no letter, except two half-width sound marks.
_MANY_MARKS = re.compile(r"(?:[^\0-\u02ff\w]|[\uff9e\uff9f]){32,}")
_IMAGE = "an image; only the tasks on images read those, and only from files that are named"
_SIGNATURES = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods) or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office file (.xls, .doc); save it as CSV or plain text",
    b"PAR1\x15": "a Parquet file; export it as CSV or JSON Lines",
    b"SQLite format 3\0": "a database; export a table as CSV",
    b"\xff\xd8\xff": _IMAGE,
    b"\x89PNG\r\n": _IMAGE,
    b"%PDF-1.": "a PDF document; export its text",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it, or give it a name that ends in .gz",
    b"BZh91AY&SY": "compressed with bzip2; unpack it",
    b"\xfd7zXZ\0": "compressed with xz; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
}


def paths_of(files: Files) -> list[str]:
    paths = [files] if isinstance(files, str | Path) else files
    if not paths:
        raise ValueError("expected one file or more")
    return [os.fspath(path) for path in paths]


def name_of(path: str | Path) -> str:
    """What messages call a file."""
    return "standard input" if path == "-" else str(path)


def printable(name: str) -> str:
    """A file's name may hold bytes that are not text, which are written as escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def suffix_of(path: str | Path) -> str:
    """The extension in lower case, without any ".gz" after it."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def is_gzipped(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gz"


@contextlib.contextmanager
def open_bytes(path: str | Path) -> Iterator[IO[bytes]]:
    """A file's bytes, decompressed if its name ends in ".gz"; "-" is standard input."""
    if path == "-":
        if sys.stdin is None:
            raise ValueError("standard input is closed; name a file instead of -")
        yield sys.stdin.buffer
        return
    with open(path, "rb") as file:
        yield unpacked(file, str(path)) if is_gzipped(path) else file


def most_unpacked(packed_bytes: int) -> int:
    return MAX_EXPANSION * packed_bytes + MAX_FREE_BYTES


def unpacked(file: IO[bytes], name: str) -> IO[bytes]:
    """The contents of a gzip file. Reading them raises a ValueError if they are damaged or vast."""
    return io.BufferedReader(_Gunzipped(file, name), 1 << 16)


def refuse_other_formats(start: bytes, name: str) -> None:
    """Say what a file is, if its first bytes are those of a well-known binary format."""
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise ValueError(f"{name} is not text but {kind}")


def read_text(
    path: str | Path,
    encoding: str = "utf-8",
    *,
    most: int = MAX_TEXT_BYTES,
    longest_line: int = MAX_LINE_BYTES,
) -> str:
    """A file's text, without a byte-order mark and with "\\n" as every line's end.

    A name that ends in ".gz" is decompressed, and "-" is standard input.
    A file that holds no text, or more than so many bytes in all or in a line, is a ValueError.
    """
    name, content = name_of(path), read_text_bytes(path, most, longest_line)
    try:
        text = _decode(content, encoding).removeprefix(_BYTE_ORDER_MARK)
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        # The error's bytes end where the file does, but may leave out a byte-order mark.
        start = len(content) - len(error.object) + error.start
        line = _decode(content[:start], encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{name}, line {line}: the byte 0x{content[start]:02x} is not {encoding} text; "
            f"{_ADVICE}"
        ) from None
    except UnicodeError as error:
        raise ValueError(f"{name} is not {encoding} text ({error}); {_ADVICE}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name}, line {line}: text cannot hold a NUL; remove it, or {_ADVICE}")
    if not text or text.isspace():
        raise ValueError(f"{name} is empty")
    return text


def read_text_bytes(
    path: str | Path, most: int = MAX_TEXT_BYTES, longest_line: int = MAX_LINE_BYTES
) -> bytes:
    """A text file's bytes. It is read only as far as it takes to refuse it."""
    name, content, unended = name_of(path), io.BytesIO(), 0  # the last line's bytes so far
    is_plain = path != "-" and not is_gzipped(path)
    with open_bytes(path) as file:
        size = os.path.getsize(path) if is_plain else 0
        while chunk := file.read(min(_CHUNK, longest_line)):  # so any longer line spans two
            if not content.tell():
                refuse_other_formats(chunk, name)
            if max(size, content.tell() + len(chunk)) > most:
                raise ValueError(f"{name} is too long; such a file may have {most:,} bytes")
            ends = [at for x in b"\n\r" for at in (chunk.find(x), chunk.rfind(x)) if at >= 0]
            if unended + min(ends, default=len(chunk)) > longest_line:
                line = content.getvalue().count(b"\n") + 1
                raise ValueError(
                    f"{name}, line {line} is too long; a line may have {longest_line:,} bytes"
                )
            unended = len(chunk) - 1 - max(ends) if ends else unended + len(chunk)
            content.write(chunk)
    return content.getvalue()


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this does not break at form feeds or Unicode's separators."""
    return text.removesuffix("\n").split("\n")


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return ((number, line) for number, line in enumerate(split_lines(text), 1) if line.strip())


def normalized(form: Literal["NFC", "NFD", "NFKC"], text: str) -> str:
    """The result of `unicodedata.normalize`, in linear time.

    That sorts each run of combining marks by insertion, so long runs are given to it in order.
    """
    if text.isascii():
        return text
    decomposition: Literal["NFD", "NFKD"] = "NFKD" if form == "NFKC" else "NFD"

    def in_order(run: re.Match[str]) -> str:
        parts = "".join(unicodedata.normalize(decomposition, x) for x in run[0])
        groups = groupby(parts, lambda x: unicodedata.combining(x) > 0)
        return "".join(x for _, group in groups for x in sorted(group, key=unicodedata.combining))

    return unicodedata.normalize(form, _MANY_MARKS.sub(in_order, text))


def is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        containers = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for each in containers for x in each if isinstance(x, dict | list)]
        if not level:
            return False
    return True


def _decode(content: bytes, encoding: str, errors: str = "strict") -> str:
    """A lone CR ends a line only where most lines end so. Elsewhere it is a space."""
    text = io.TextIOWrapper(io.BytesIO(content), encoding, errors, newline="").read()
    if "\r" not in text:
        return text
    text = _WINDOWS_END.sub("\n", text)
    return text.replace("\r", "\n" if text.count("\r") > text.count("\n") else " ")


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
