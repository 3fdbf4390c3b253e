"""`Group`: some ranks, and the ways in which they exchange arrays and JSON values.

Only raw buffers travel. mpi4py's lower-case methods would pickle, and are never called.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sampan.distributed.waiting import wait_for

Array: TypeAlias = NDArray[Any]


class Pending:
    """An operation under way. Leave its arrays alone until it is done."""

    def __init__(self, request: Any = None, *arrays: Array) -> None:
        self._request = request
        self._arrays = arrays  # MPI has only their addresses

    def is_done(self) -> bool:
        """Asking also moves the operation along."""
        return self._request is None or bool(self._request.Test())

    def wait(self) -> None:
        try:
            wait_for(self.is_done)
        except BaseException:
            _interrupted.append(self)
            raise


_interrupted: list[Pending] = []  # kept for good, since MPI may yet write to their arrays


class Message(NamedTuple):
    """A message that has arrived, and has yet to be received."""

    source: int
    tag: int
    nbytes: int


class Group:
    """Ranks that work together. Without a communicator it is this process alone, and needs no MPI.

    All ranks of a group call its collectives in the same order. Arrays that are written must be
    contiguous. Sums take integers and floats; all else takes any dtype.
    """

    def __init__(self, communicator: Any = None) -> None:
        self.communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.Get_rank()
        self.size: int = 1 if communicator is None else communicator.Get_size()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def split(self, colour: int) -> Group:
        """The ranks that give the same colour, a number from 0 up, in their present order."""
        if self.communicator is None:
            return self
        self.barrier()  # splitting spins, so nobody starts until all can
        return Group(self.communicator.Split(colour, self.rank))

    @functools.cached_property
    def machine(self) -> Group:
        """The ranks that can share memory with this one. The first use is a collective."""
        if self.communicator is None:
            return self
        self.barrier()
        return Group(self.communicator.Split_type(_mpi().COMM_TYPE_SHARED, self.rank))

    def barrier(self) -> None:
        self.start_barrier().wait()

    def start_barrier(self) -> Pending:
        return Pending(self.communicator.Ibarrier() if self.size > 1 else None)

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Overwrite `array` with the root's."""
        if self.size > 1:
            Pending(self.communicator.Ibcast(_bytes_of(array), root), array).wait()

    def sum(self, array: Array) -> Array:
        """Overwrite `array` with the sum of all ranks' arrays, and return it."""
        self.start_sum(array, array).wait()
        return array

    def start_sum(self, source: Array, destination: Array) -> Pending:
        """The two may be the same memory. Each addition of 16-bit floats rounds to 16 bits."""
        is_half = source.dtype.name in ("float16", "bfloat16")
        if source.dtype.kind not in "iuf" and not is_half:
            raise TypeError(f"Group: cannot sum {source.dtype}; use integers or floats")
        if self.size == 1:
            destination[...] = source.reshape(destination.shape)
            return Pending()
        source, destination = _flat(np.ascontiguousarray(source)), _flat(destination)
        add = _addition_of(source.dtype) if is_half else _mpi().SUM
        if is_half:
            source, destination = source.view(np.uint16), destination.view(np.uint16)
        sent = _mpi().IN_PLACE if np.may_share_memory(source, destination) else source
        return Pending(self.communicator.Iallreduce(sent, destination, add), source, destination)

    def gather(self, part: Array) -> list[Array]:
        """Every rank's array, on every rank. They may differ in the length of their first axis."""
        lengths = np.empty(self.size, np.int64)
        self.start_gather(np.array([len(part)], np.int64), lengths).wait()
        whole = np.empty((lengths.sum(), *part.shape[1:]), part.dtype)
        self.start_gather(part, whole, (lengths * math.prod(part.shape[1:])).tolist()).wait()
        return np.split(whole, lengths.cumsum()[:-1])

    def start_gather(
        self, source: Array, destination: Array, sizes: Sequence[int] | None = None
    ) -> Pending:
        """Lay every rank's elements end to end. `sizes` counts each rank's, if they are unequal."""
        sent, received = _bytes_of(np.ascontiguousarray(source)), _bytes_of(destination)
        if self.size == 1:
            received[...] = sent
            return Pending()
        nbytes = [size * source.itemsize for size in sizes or [source.size] * self.size]
        return Pending(self.communicator.Iallgatherv(sent, [received, nbytes]), sent, received)

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Messages from one rank to another keep their order. Tags are below 32,768."""
        self.start_send(array, to, tag).wait()

    def start_send(self, array: Array, to: int, tag: int = 0) -> Pending:
        sent = _bytes_of(np.ascontiguousarray(array))
        return Pending(self.communicator.Isend(sent, to, tag), sent)

    def receive(self, array: Array, source: int, tag: int = 0) -> Array:
        """Overwrite `array` with a message, and return it."""
        self.start_receive(array, source, tag).wait()
        return array

    def start_receive(self, array: Array, source: int, tag: int = 0) -> Pending:
        return Pending(self.communicator.Irecv(_bytes_of(array), source, tag), array)

    def probe(self, source: int | None = None, tag: int | None = None) -> Message | None:
        """The first message that has arrived from `source` with `tag`; None stands for any."""
        mpi = _mpi()
        status = mpi.Status()
        source = mpi.ANY_SOURCE if source is None else source
        if not self.communicator.Iprobe(source, mpi.ANY_TAG if tag is None else tag, status):
            return None
        return Message(status.Get_source(), status.Get_tag(), status.Get_count(mpi.BYTE))

    def next_message(self, source: int | None = None, tag: int | None = None) -> Message:
        """Wait until `probe` finds one."""
        return wait_for(lambda: self.probe(source, tag))

    def broadcast_value(self, value: Any, root: int = 0) -> Any:
        """The root's value, as JSON gives it back: tuples become lists, and keys text."""
        text = encode(value if self.rank == root else None)
        length = np.array([len(text)], np.int64)
        self.broadcast(length, root)
        text = text if self.rank == root else np.empty(length[0], np.uint8)
        self.broadcast(text, root)
        return decode(text)

    def gather_values(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [decode(text) for text in self.gather(encode(value))]

    def send_value(self, value: Any, to: int, tag: int = 0) -> None:
        self.send(encode(value), to, tag)

    def receive_value(self, source: int, tag: int = 0) -> Any:
        nbytes = self.next_message(source, tag).nbytes
        return decode(self.receive(np.empty(nbytes, np.uint8), source, tag))


def encode(value: Any) -> Array:
    return np.frombuffer(bytearray(json.dumps(value), "ascii"), np.uint8)


def decode(text: Array) -> Any:
    return json.loads(text.tobytes())


def _flat(array: Array) -> Array:
    if not array.flags.c_contiguous:
        raise ValueError(
            f"Group: cannot receive into an array of shape {array.shape} and strides "
            f"{array.strides}; give a contiguous one"
        )
    return array.reshape(-1)


def _bytes_of(array: Array) -> Array:
    return _flat(array).view(np.uint8)


@functools.cache
def _addition_of(dtype: np.dtype[Any]) -> Any:
    """An operation for a type that MPI lacks. MPI calls it while a sum is being polled."""

    def add(terms: Any, totals: Any, mpi_type: Any) -> None:
        sums = np.frombuffer(totals, dtype)
        with np.errstate(all="ignore"):
            sums += np.frombuffer(terms, dtype)

    return _mpi().Op.Create(add, commute=True)


@functools.cache
def _mpi() -> Any:
    from mpi4py import MPI

    return MPI
