"""What the importer refuses, and the limits that it keeps."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sampan.ir.sizes import Dim, describe, example

NEWEST_OPSET = 29
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_NESTING = 16  # of graphs in graphs, and of functions that call functions
MAX_OPERATIONS = 200_000  # once functions are inlined
MAX_INLINED = 2**26  # bytes of functions, counted at each call, and of untied vectors
MAX_RANK = 32
MAX_ELEMENTS = 2**31  # of any one value
MAX_TOTAL = 2**34  # elements of the values that are held at one time
MAX_CONSTANT = 256  # elements of a stored tensor that shapes may be computed from
MAX_KNOWN = 2**12  # elements of a value that is used as a shape, as axes or the like
MAX_ITERATIONS = 20_000  # of all the Loops in one call

_room = ContextVar("room", default=MAX_ELEMENTS)
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel, _brief.maxlist, _brief.maxtuple = 100, 2, 8, 8


class UnsupportedError(ValueError):
    """The model may be valid ONNX, but it uses something that Sampan lacks."""


class TooLargeError(ValueError):
    """The model asks for more memory than the limits allow."""


class OutOfRangeError(ValueError, IndexError):
    """Like any fault in a graph it is a ValueError, and as in a compiled call an IndexError."""


def require_room(shape: Sequence[Dim]) -> None:
    """Call this before making a value whose shape the file chooses."""
    count = 1
    for size in shape:
        if example(size) < 0:
            raise ValueError(f"the shape {describe(shape)} has a negative size")
        count *= max(example(size), 1)
    if len(shape) > MAX_RANK:
        raise ValueError(f"a value with {len(shape)} axes is beyond the limit of {MAX_RANK}")
    if count > _room.get():
        raise TooLargeError(
            f"the shape {describe(shape)} is beyond the limit of {_room.get():,} elements"
        )


@contextmanager
def room_for(elements: int) -> Iterator[None]:
    """Within this, `require_room` keeps a lower limit."""
    token = _room.set(elements)
    try:
        yield
    finally:
        _room.reset(token)


def require_total(elements: int) -> None:
    if elements > MAX_TOTAL:
        raise TooLargeError(f"the values come to more than the limit of {MAX_TOTAL:,} elements")


def quoted(value: object) -> str:
    """Something from a file, short and safe for a terminal."""
    return _brief.repr(value).replace("\n", " ")


def within(place: object, error: Exception) -> ValueError:
    """`error` with its place in front, as the kind of refusal that it was."""
    if isinstance(error, IndexError):
        return OutOfRangeError(f"{place}: {error}")
    kind = type(error) if isinstance(error, UnsupportedError | TooLargeError) else ValueError
    return kind(f"{place}: {error}")


def read_file(path: Path) -> bytes:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, and an ONNX file may have {MAX_FILE_BYTES:,}; "
            "a larger model keeps its weights as external data"
        )
    return path.read_bytes()
