"""Word vectors in the text formats of GloVe and word2vec, and in word2vec's binary one."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampan.data.files import is_gzipped, most_unpacked, name_of, open_bytes, refuse_other_formats
from sampan.data.text.vocabulary import Vocabulary

MAX_VECTOR_BYTES = 1 << 20  # with its token

_BLOCK = MAX_VECTOR_BYTES  # read at a time
_HEADER = re.compile(rb"\s*(\d{1,18})[ \t]+(\d{1,18})[ \t\r]*\n")
_NUMBER = re.compile(rb"[-+]?((\d++\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_FRACTION = re.compile(rb"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_UNPRINTABLE = re.compile(rb"[^ -~\t\r\n]")

# The number of a line or a vector, the token, and the vector as it is written.
_Entries = Iterator[tuple[int, bytes, bytes]]


class Vectors(NamedTuple):
    """What `read_vectors` returns: tokens, and a row of `array` for each."""

    tokens: list[str]
    array: NDArray[np.float32]  # (tokens, width)

    def table_for(self, vocabulary: Vocabulary, seed: int = 0) -> tuple[NDArray[np.float32], int]:
        """An embedding table (vocabulary, width), and how many of its tokens have a vector.

        A token without a vector takes that of its lower-case form. The remaining rows are drawn
        from a normal distribution with the mean and deviation, by dimension, of those found.
        """
        rows = {token: row for row, token in enumerate(self.tokens)}
        sources = np.array([rows.get(x, rows.get(x.lower(), -1)) for x in vocabulary.tokens])
        found = self.array[sources[sources >= 0]]
        if not len(found):
            raise ValueError("the word vectors have none of the vocabulary's tokens")
        deviation = found.std(0) if len(found) > 1 else found.std()
        noise = np.random.default_rng(seed).standard_normal((len(sources), found.shape[1]), "f4")
        table = noise * deviation + found.mean(0)
        table[sources >= 0] = found
        return table, len(found)


def read_vectors(
    path: str | Path, *, keep: Vocabulary | Iterable[str] | None = None, encoding: str = "utf-8"
) -> Vectors:
    """The vectors of all tokens, or only of those in `keep` and their lower-case forms.

    The file is streamed, so memory holds only what is kept. Of two for a token, the first counts.
    """
    name = name_of(path)
    _check_encoding(encoding)
    tokens = keep.tokens if isinstance(keep, Vocabulary) else keep
    wanted = None if tokens is None else {form for x in tokens for form in (x, x.lower())}
    kept: dict[str, None] = {}
    values = bytearray()
    with open_bytes(path) as file:
        start = file.read(_BLOCK).removeprefix(codecs.BOM_UTF8)
        refuse_other_formats(start, name)
        count, width, binary, entries = _open(file, start, name)
        unit = "vector" if binary else "line"
        seen = 0
        for number, spelled, written in entries:
            seen += 1
            try:
                token = spelled.decode(encoding)
            except UnicodeDecodeError:
                raise ValueError(
                    f"{name}, {unit} {number}: {spelled[:40]!r} is not {encoding} text; "
                    "convert the file, or name its encoding"
                ) from None
            if token in kept or (wanted is not None and token not in wanted):
                continue
            vector = np.frombuffer(written, "<f4") if binary else _parse(written)
            if len(vector) != width or not np.isfinite(vector).all():
                raise ValueError(
                    f"{name}, {unit} {number}: expected {width} finite numbers after {token!r}"
                )
            kept[token] = None
            values += vector.astype(np.float32).tobytes()
    if count not in (None, seen):
        raise ValueError(
            f"{name}, line 1: the header claims {count:,} vectors, but the file holds {seen:,}"
        )
    return Vectors(list(kept), np.frombuffer(values, np.float32).reshape(len(kept), width))


def _check_encoding(encoding: str) -> None:
    try:
        compatible = b"0 \n".decode(encoding, "replace") == "0 \n"
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}") from None
    if not compatible:
        raise ValueError(f"word vectors cannot be read as {encoding}; save them as UTF-8")


def _open(file: IO[bytes], start: bytes, name: str) -> tuple[int | None, int, bool, _Entries]:
    """The header's count, the vectors' width, whether they are binary, and the entries."""
    if not start.strip():
        raise ValueError(f"{name} is empty")
    header = _HEADER.match(start)
    if not header:
        widths = Counter(_final_numbers(x) for x in start.split(b"\n", 100)[:100] if x.strip())
        width = max(sorted(widths), key=widths.__getitem__, default=0)
        if not width:
            raise ValueError(
                f"{name}, line 1: expected a token and its numbers, or word2vec's `count width`, "
                f"but it begins {start[:30]!r}"
            )
        return None, width, False, _text_entries(file, start, width, name, 1)

    count, width, start = int(header[1]), int(header[2]), start[header.end() :]
    is_text = _final_numbers(start.lstrip().partition(b"\n")[0]) >= min(width, 2)
    binary = not is_text and bool(_UNPRINTABLE.search(start, 0, 1024))
    least = count * width * (4 if binary else 2)
    if not width or least > _most_bytes(name):
        raise ValueError(
            f"{name}, line 1: the header claims {count:,} vectors of {width:,} numbers, which the "
            "file cannot hold; it may have been cut short"
        )
    if 4 * width >= MAX_VECTOR_BYTES:
        raise _too_long(name, 1)
    if binary:
        return count, width, True, _binary_entries(file, start, width, name)
    return count, width, False, _text_entries(file, start, width, name, header[0].count(b"\n") + 1)


def _most_bytes(name: str) -> float:
    if not os.path.isfile(name):
        return float("inf")
    size = os.path.getsize(name)
    return most_unpacked(size) if is_gzipped(name) else size


def _too_long(name: str, line: int) -> ValueError:
    return ValueError(
        f"{name}, line {line}: a vector is too long; with its token it may have "
        f"{MAX_VECTOR_BYTES:,} bytes"
    )


def _final_numbers(line: bytes) -> int:
    """How many numbers end a line, after a first field that is a token whatever it looks like."""
    return len(list(takewhile(_NUMBER.fullmatch, line.split()[:0:-1])))


def _text_entries(file: IO[bytes], start: bytes, width: int, name: str, first: int) -> _Entries:
    rest = iter(lambda: file.readline(MAX_VECTOR_BYTES + 1), b"")
    for number, line in enumerate(chain(io.BytesIO(start + next(rest, b"")), rest), first):
        if len(line) > MAX_VECTOR_BYTES:
            raise _too_long(name, number)
        line = line.rstrip()
        token, _, written = line.partition(b" ")
        if line.count(b" ") != width or b"  " in line:  # seldom, so most lines are never split
            if not line:
                continue
            if b"\r" in line:
                raise ValueError(f"{name}, line {number}: lines must end with LF or CRLF, not CR")
            token, *fields = line.rsplit(None, width)
            written = b" ".join(fields)
            last_part = token.split()[1:][-1:]
            if len(fields) < width or any(map(_FRACTION.fullmatch, last_part)):
                raise ValueError(
                    f"{name}, line {number}: expected a token and {width} numbers, "
                    f"but found {_final_numbers(line)}"
                )
        yield number, token, written


def _binary_entries(file: IO[bytes], block: bytes, width: int, name: str) -> _Entries:
    position, number = 0, 1
    while True:
        space = block.find(b" ", position)
        end = space + 1 + 4 * width
        if space >= 0 and end <= len(block):
            # The original tool ends each vector with a newline, and others do not.
            yield number, block[position:space].lstrip(b"\n"), block[space + 1 : end]
            position, number = end, number + 1
        elif len(block) - position < _BLOCK and (more := file.read(_BLOCK)):
            block, position = block[position:] + more, 0
        elif block[position:].strip():
            raise ValueError(f"{name}, vector {number}: the file is cut short or damaged here")
        else:
            return


def _parse(written: bytes) -> NDArray[np.float32]:
    """The numbers, or none if any field is not one."""
    try:
        with np.errstate(over="ignore"):
            return np.array(list(map(float, written.split())), np.float32)
    except ValueError:
        return np.empty(0, np.float32)
