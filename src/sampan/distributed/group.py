"""`Group`: some ranks, and the ways in which they exchange arrays and JSON values.

Only raw buffers travel. mpi4py's lower-case methods would pickle, and are never called.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sampan.core.deferred.tape import Tape
from sampan.distributed.waiting import wait_for
from sampan.ir.node import Array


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


class Group:
    """Ranks that work together. `world()` gives them all; `rank` is this one's number among `size`.

    Without a communicator of mpi4py's, a group is this process alone and needs no MPI.
    All ranks of a group call its collectives in the same order. Arrays that are written must be
    contiguous. Sums take integers and floats; all else takes any dtype.
    """

    def __init__(self, communicator: Any = None) -> None:
        self.communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.Get_rank()
        self.size: int = 1 if communicator is None else communicator.Get_size()
        Tape.has_peers |= self.size > 1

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
        return Group(self.communicator.Split_type(mpi().COMM_TYPE_SHARED, self.rank))

    def barrier(self) -> None:
        """Wait until all ranks have come here."""
        self._start_barrier().wait()

    def _start_barrier(self) -> Pending:
        return Pending(self.communicator.Ibarrier() if self.size > 1 else None)

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Overwrite `array` with the root's."""
        if self.size > 1:
            Pending(self.communicator.Ibcast(bytes_of(array), root), array).wait()

    def sum(self, array: Array) -> Array:
        """Overwrite `array` with the sum of all ranks' arrays, and return it."""
        self._start_sum(array, array).wait()
        return array

    def _start_sum(self, source: Array, destination: Array) -> Pending:
        """The two may be the same memory. Each addition of 16-bit floats rounds to 16 bits."""
        is_half = source.dtype.name in ("float16", "bfloat16")
        if source.dtype.kind not in "iuf" and not is_half:
            raise TypeError(f"Group: cannot sum {source.dtype}; use integers or floats")
        if self.size == 1:
            destination[...] = source.reshape(destination.shape)
            return Pending()
        source, destination = _flat(np.ascontiguousarray(source)), _flat(destination)
        add = _addition_of(source.dtype) if is_half else mpi().SUM
        if is_half:
            source, destination = source.view(np.uint16), destination.view(np.uint16)
        sent = mpi().IN_PLACE if np.may_share_memory(source, destination) else source
        return Pending(self.communicator.Iallreduce(sent, destination, add), source, destination)

    def gather(self, part: Array) -> list[Array]:
        """Every rank's array, on every rank. They may differ in the length of their first axis."""
        lengths = np.empty(self.size, np.int64)
        self._start_gather(np.array([len(part)], np.int64), lengths).wait()
        whole = np.empty((lengths.sum(), *part.shape[1:]), part.dtype)
        self._start_gather(part, whole, (lengths * math.prod(part.shape[1:])).tolist()).wait()
        return np.split(whole, lengths.cumsum()[:-1])

    def _start_gather(
        self, source: Array, destination: Array, sizes: Sequence[int] | None = None
    ) -> Pending:
        """Lay every rank's elements end to end. `sizes` counts each rank's, if they are unequal."""
        sent, received = bytes_of(np.ascontiguousarray(source)), bytes_of(destination)
        if self.size == 1:
            received[...] = sent
            return Pending()
        nbytes = [size * source.itemsize for size in sizes or [source.size] * self.size]
        return Pending(self.communicator.Iallgatherv(sent, [received, nbytes]), sent, received)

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


def bytes_of(array: Array) -> Array:
    return _flat(array).view(np.uint8)


@functools.cache
def _addition_of(dtype: np.dtype[Any]) -> Any:
    """An operation for a type that MPI lacks. MPI calls it while a sum is being polled."""

    def add(terms: Any, totals: Any, mpi_type: Any) -> None:
        sums = np.frombuffer(totals, dtype)
        with np.errstate(all="ignore"):
            sums += np.frombuffer(terms, dtype)

    return mpi().Op.Create(add, commute=True)


@functools.cache
def mpi() -> Any:
    from mpi4py import MPI

    return MPI
