"""Work that Python does beside a program, such as an exchange with other processes.

A start hands a value to an `ExternalCall`, and a wait gives the result. In a trace, each of them
takes the *token* of the one before it, a value without elements, and the last token is an output.
So no pass needs to know that they must not be merged, dropped, reordered or moved out of a loop.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array, Fusion, Node, Primitive, mode
from sampan.ir.primitives.sources import constant, placeholder
from sampan.ir.sizes import Shape

_TOKEN: tuple[Shape, DType] = (0,), dtypes.uint8

# (source's address, destination's address, source's shape, source's dtype, CUDA stream)
Enqueue: TypeAlias = Callable[[int, int, tuple[int, ...], DType, int], None]


class ExternalCall(ABC):
    """Its methods run in the middle of a program, and so must not use tensors."""

    works_in_place = False  # whether the destination is the source itself

    @abstractmethod
    def start(self, source: Array, destination: Array) -> Any:
        """Begin to fill `destination`, and return a handle. Both arrays are on the host, in C
        order, and may be used until the wait returns. Nothing may keep them for longer.
        """

    @abstractmethod
    def wait(self, handle: Any) -> None:
        """Return when the destination is complete."""

    def enqueuer(self) -> Enqueue | None:
        """A way to do all the work on a CUDA device, which then takes it in place of the host's."""
        return None

    def __str__(self) -> str:
        return type(self).__name__


class PendingCall:
    """A call that has started on the host. If an error cuts it off, its arrays are kept for good,
    since it may yet write to them and a wait might never end.
    """

    def __init__(self, call: ExternalCall, source: Array, destination: Array) -> None:
        _unfinished.add(self)
        self._call, self._source, self._destination = call, source, destination
        self._handle = call.start(source, destination)

    def wait(self) -> Array:
        self._call.wait(self._handle)
        _unfinished.discard(self)
        return self._destination


_unfinished: set[PendingCall] = set()


def _start(
    source: Array, *token: Array, call: ExternalCall, shape: tuple[int, ...], dtype: DType
) -> tuple[PendingCall]:
    source = np.array(source, order="C")  # its tensor may be written to before the wait
    return (
        PendingCall(call, source, source if call.works_in_place else np.empty(shape, dtype.numpy)),
    )


# It has the shape and dtype of the result, but only a wait may read it.
START = Primitive(
    "start",
    Fusion.OTHER,
    lambda *inputs, call, shape, dtype: (shape, dtype),
    _start,
    only_moves=True,
)
WAIT = Primitive(
    "wait",
    Fusion.OTHER,
    lambda started, *token, call: (started.shape, started.dtype),
    lambda started, *token, call: started[0].wait(),
    only_moves=True,
)
# The token of a node. It is on the host, so that it draws no later call to a device.
AFTER = Primitive(
    "after",
    Fusion.OTHER,
    lambda x, place: _TOKEN,
    lambda x, place: np.empty(0, np.uint8),
    only_moves=True,
)


class Chain:
    """The starts and waits of a trace, or of one step of a loop."""

    def __init__(self, first: Node) -> None:
        self.first = self.last = first  # tokens
        self.of_trace: Chain | None = None  # for a loop, the outermost chain
        self.in_flight: list[Node] = []

    @property
    def is_empty(self) -> bool:
        return self.last is self.first

    def append(self, node: Node) -> Node:
        self.last = AFTER(node, place=None)
        return node


class _Open(threading.local):
    chain: Chain


_open = _Open()


def open_chain() -> Chain:
    """That of the innermost trace or loop."""
    return _open.chain


@contextmanager
def chained(in_loop: bool) -> Iterator[Chain]:
    """Collect the calls that are traced within. A loop carries their token as one more state."""
    chain = Chain(placeholder(*_TOKEN) if in_loop else constant(0, *_TOKEN))
    outer = getattr(_open, "chain", chain)
    chain.of_trace = (outer.of_trace or outer) if in_loop else None
    _open.chain = chain
    try:
        yield chain
    finally:
        _open.chain = outer
        if outer is chain:
            del _open.chain
    if chain.in_flight:
        raise _unmatched(chain.in_flight[0])


@contextmanager
def outside_loops() -> Iterator[None]:
    """Calls that are traced within run once, before the open loops, so use nothing from those."""
    if not mode.symbolic:
        yield
        return
    inner, _open.chain = _open.chain, _open.chain.of_trace or _open.chain
    try:
        yield
    finally:
        _open.chain = inner


def start(call: ExternalCall, source: Node, shape: Shape, dtype: DType) -> Node:
    """Begin `call`, whose result has the given shape and dtype. No gradient flows through it."""
    if not mode.symbolic:
        return START(source, call=call, shape=shape, dtype=dtype)
    chain = open_chain()
    chain.in_flight.append(START(source, chain.last, call=call, shape=shape, dtype=dtype))
    return chain.append(chain.in_flight[-1])


def wait(started: Node) -> Node:
    """The result of a start, which takes exactly one wait."""
    call = started.attrs["call"]
    if not (mode.symbolic or started.is_traced or started.released):
        result = WAIT(started, call=call)
        started.value, started.released = None, True
        return result
    if not mode.symbolic or started not in open_chain().in_flight:
        raise _unmatched(started)
    chain = open_chain()
    chain.in_flight.remove(started)
    return chain.append(WAIT(started, chain.last, call=call))


def _unmatched(started: Node) -> RuntimeError:
    return RuntimeError(
        f"{started.attrs['call']} must be waited for once, in the compiled function or the "
        "scan's cell that starts it"
    )
