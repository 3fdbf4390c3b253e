"""Arrays that all ranks of a machine see, in an MPI shared window."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from sampan.distributed.group import Group
from sampan.ir.node import Array

_CACHE_LINE = 64  # bytes. No two arrays share one, so that writers disturb each other less

# Each machine's windows, with the array that all views of one keep alive
_windows: dict[Group, list[tuple[Any, weakref.ref[Array]]]] = defaultdict(list)


def shared_like(machine: Group, arrays: Sequence[Array]) -> list[Array]:
    """Arrays of these shapes and dtypes, with any contents. All ranks of `machine` call this."""
    from mpi4py import MPI

    _free_unused(machine)
    starts = [0, *accumulate(-(-x.nbytes // _CACHE_LINE) * _CACHE_LINE for x in arrays)]
    nbytes = starts[-1] + _CACHE_LINE
    window = MPI.Win.Allocate_shared(0 if machine.rank else nbytes, comm=machine.communicator)
    memory = np.frombuffer(window.Shared_query(0)[0], np.uint8, nbytes)
    _windows[machine].append((window, weakref.ref(memory)))
    first = -memory.ctypes.data % _CACHE_LINE  # alike on all ranks, which map whole pages
    return [
        memory[first + start :][: x.nbytes].view(x.dtype).reshape(x.shape)
        for x, start in zip(arrays, starts, strict=False)
    ]


def _free_unused(machine: Group) -> None:
    """Freeing takes all ranks, and would leave any compiled step or view with a dead address.

    So a window lasts until the next is made after every rank has dropped its arrays.
    """
    windows = _windows[machine]
    users = machine.sum(np.array([0, *(memory() is not None for _, memory in windows)]))[1:]
    for position in np.flatnonzero(users == 0)[::-1]:
        windows.pop(position)[0].Free()
