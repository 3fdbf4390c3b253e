"""Text files: plain, gzipped or on standard input."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TypeAlias, cast

Files: TypeAlias = str | Path | Sequence[str | Path]

_ADVICE = "name its encoding with --encoding"
_BYTE_ORDER_MARK = "\ufeff"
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


@contextlib.contextmanager
def open_bytes(path: str | Path) -> Iterator[IO[bytes]]:
    """A file's bytes, decompressed if its name ends in ".gz"; "-" is standard input."""
    if path == "-":
        yield sys.stdin.buffer
        return
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield cast("IO[bytes]", file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error})") from None


def refuse_other_formats(start: bytes, name: str) -> None:
    """Say what a file is, if its first bytes are those of a well-known binary format."""
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise ValueError(f"{name} is not text but {kind}")


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A file's text, without a byte-order mark and with "\\n" as every line's end.

    A name that ends in ".gz" is decompressed, and "-" is standard input.
    A file that holds no text is a ValueError.
    """
    name = name_of(path)
    with open_bytes(path) as file:
        content = file.read()
    refuse_other_formats(content, name)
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


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this does not break at form feeds or Unicode's separators."""
    return text.removesuffix("\n").split("\n")


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return ((number, line) for number, line in enumerate(split_lines(text), 1) if line.strip())


def _decode(content: bytes, encoding: str, errors: str = "strict") -> str:
    return io.TextIOWrapper(io.BytesIO(content), encoding, errors).read()
