"""`Hogwild`: workers update one set of weights in shared memory, and never take a lock."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from sampan.core.jit.compile import compile as compile_function
from sampan.core.storage import Storage
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import replace_storage, steps_of, storage_of
from sampan.core.tensor.gradients import RowGradient
from sampan.distributed.group import Group
from sampan.distributed.rendezvous import world
from sampan.distributed.strategies.base import Role, Strategy, Synchronizer, require_whole
from sampan.ir.node import Array, mode
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.optim.optimizer import parameters_of

_CACHE_LINE = 64  # bytes. No two arrays share one, so that writers disturb each other less

# Each machine's windows, with the array that all views of one keep alive
_windows: dict[Group, list[tuple[Any, weakref.ref[Array]]]] = defaultdict(list)


class Hogwild(Strategy):
    """Each worker makes an update of its own from its rows of a batch, and waits for no other.

    The workers of a machine share their weights, and machines average theirs each
    `exchange_every` steps. Optimizer state is not shared: a race could leave Adam's two moments
    at odds, and make its next step huge. A checkpoint has rank 0's.
    """

    def __init__(self, group: Group | None = None, *, exchange_every: int = 10) -> None:
        require_whole("hogwild", 1, exchange_every=exchange_every)
        super().__init__(group or world())
        self.synchronizer = HogwildSynchronizer(self.group, exchange_every)


class HogwildSynchronizer(Synchronizer):
    def __init__(self, group: Group, every: int) -> None:
        super().__init__(group)
        self._every = every
        self._parameters: list[Tensor] = []  # those that are shared
        self._own: list[Storage] = []  # where they live outside the steps
        self._shared: dict[Storage, Storage] = {}  # by their own
        self._deferred: tuple[list[Tensor | RowGradient | None], float | None] | None = None
        self._compiled_update = compile_function(super().update)

    def start(self, model: Module, optimizer: Optimizer) -> Role:
        self._optimizer = optimizer
        for parameter in parameters_of(self._optimizer):
            if parameter.device.type != "cpu":
                raise ValueError(
                    f"hogwild: workers share the host's memory, but a parameter is on "
                    f"{parameter.device}; use the CPU, or parameter-server with worker_groups"
                )
        rank = self.group.rank
        return Role(self.group, rank, (1.0,) * self.group.size, team=range(rank, rank + 1))

    def spread(self) -> None:
        if self.group.size == 1:
            return
        machine = self.group.machine
        self._parameters = parameters_of(self._optimizer)
        self._own = [storage_of(parameter) for parameter in self._parameters]
        if new := [x for x in dict.fromkeys(self._own) if x not in self._shared]:
            arrays = _shared_like(machine, [_array_of(x) for x in new])
            self._shared |= {x: Storage(None, y) for x, y in zip(new, arrays, strict=True)}
        self._shared = {own: self._shared[own] for own in self._own}
        for shared in self._shared.values():
            shared.is_pinned = True
        if machine.rank == 0:
            for own, shared in self._shared.items():
                _array_of(shared)[...] = own.array
        machine.barrier()
        self._move_to([self._shared[own] for own in self._own])

    def update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """Compiled, the update is a program of its own, which writes each element as it reads it.

        Within the step's, new weights may be made by their gradient's product and copied in at
        the end, over whatever other workers have done meanwhile.
        """
        if not mode.eager:
            self._deferred = [x.grad for x in parameters_of(optimizer)], max_grad_norm
        else:
            super().update(optimizer, max_grad_norm)

    def after_step(self, step: int) -> None:
        if self._deferred:
            (grads, max_grad_norm), self._deferred = self._deferred, None
            for parameter, grad in zip(parameters_of(self._optimizer), grads, strict=True):
                parameter.grad = grad
            self._compiled_update(self._optimizer, max_grad_norm)
            self._optimizer.zero_grad()
        if self.group.size == 1:
            return
        if len(parameters_of(self._optimizer)) > len(
            self._parameters
        ):  # the optimizer has a new group
            self.gather()
            self.spread()
        elif step % self._every == 0:
            self._average_machines(is_quiet=False)

    def gather(self) -> None:
        if self.group.size == 1:
            return
        self.group.machine.barrier()
        self._average_machines(is_quiet=True)
        self.group.machine.barrier()
        for own, shared in self._shared.items():
            own.store((), shared.array)
        self._move_to(self._own)
        self.group.machine.barrier()  # or one could train on while another is still copying

    def _average_machines(self, is_quiet: bool) -> None:
        """Each machine's first rank does this. Unless `is_quiet`, the others go on meanwhile."""
        machine = self.group.machine
        if machine.size == self.group.size or self._leaders is None:
            return
        for array in map(_array_of, self._shared.values()):
            before: Array = array.astype(np.float64 if array.itemsize == 8 else np.float32)
            mean = self._leaders.sum(np.asarray(before * (machine.size / self.group.size)))
            if is_quiet:
                array[...] = mean
            else:
                array += (mean - before).astype(array.dtype)  # keeps the updates made meanwhile

    def _move_to(self, storages: list[Storage]) -> None:
        for parameter, storage in zip(self._parameters, storages, strict=True):
            replace_storage(parameter, storage, steps_of(parameter))

    @functools.cached_property
    def _leaders(self) -> Group | None:
        is_leader = self.group.machine.rank == 0
        group = self.group.split(int(is_leader))
        return group if is_leader else None


def _shared_like(machine: Group, arrays: Sequence[Array]) -> list[Array]:
    """Arrays of these shapes and dtypes, with any contents, in an MPI shared window.

    All ranks of `machine` call this, and see the same memory.
    """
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


def _array_of(storage: Storage) -> Array:
    assert isinstance(storage.array, np.ndarray)
    return storage.array
