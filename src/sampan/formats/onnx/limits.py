"""The limits that the importer keeps, and its errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sampan.ir.sizes import Dim, describe, example
from sampan.untrusted import TypedError, require_size

NEWEST_OPSET = 29
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_NESTING = 16  # of graphs in graphs, and of functions that call functions
MAX_OPERATIONS = 200_000  # once functions are inlined
MAX_INLINED = 2**26  # bytes of functions, counted at each call
MAX_COPIED = 64  # the tensors that are parted, beyond MAX_INLINED, as a multiple of those stored
MAX_RANK = 32
MAX_ELEMENTS = 2**31  # of any one value
MAX_TOTAL = 2**34  # elements of the values that are held at one time
MAX_CONSTANT = 256  # elements of a stored tensor that shapes may be computed from
MAX_KNOWN = 2**12  # elements of a value that is used as a shape, as axes or the like
MAX_ITERATIONS = 20_000  # of all the Loops in one call

_room = ContextVar("room", default=MAX_ELEMENTS)


class UnsupportedError(TypedError):
    """The model may be valid ONNX, but it uses something that Sampan lacks."""


class TooLargeError(TypedError):
    """The model asks for more memory than the limits allow."""


class OutOfRangeError(TypedError, IndexError):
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


def require_few_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise ValueError(f"it has more than {MAX_OPERATIONS:,} operations")


def require_shallow(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"its functions or graphs are nested more than {MAX_NESTING} deep")


def read_file(path: Path) -> bytes:
    require_size(path, MAX_FILE_BYTES, "a larger ONNX model keeps its weights as external data")
    return path.read_bytes()
