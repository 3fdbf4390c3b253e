"""`Hogwild`: workers update one set of weights in shared memory, and never take a lock."""

from __future__ import annotations

import functools

import numpy as np

from sampan.core.compile import compile as compile_function
from sampan.core.storage import Storage
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient
from sampan.distributed.group import Group
from sampan.distributed.joining import world
from sampan.distributed.shared_memory import shared_like
from sampan.distributed.strategy import Role, Strategy, require_whole
from sampan.ir.node import Array, mode
from sampan.nn import Module
from sampan.optim import Optimizer


class Hogwild(Strategy):
    """Each worker makes an update of its own from its rows of a batch, and waits for no other.

    The workers of a machine share their weights, and machines average theirs each
    `exchange_every` steps. Optimizer state is not shared: a race could leave Adam's two moments
    at odds, and make its next step huge. A checkpoint has rank 0's.
    """

    def __init__(self, group: Group | None = None, *, exchange_every: int = 10) -> None:
        require_whole("hogwild", 1, exchange_every=exchange_every)
        super().__init__(group or world())
        self._every = exchange_every
        self._parameters: list[Tensor] = []  # those that are shared
        self._own: list[Storage] = []  # where they live outside the steps
        self._shared: dict[Storage, Storage] = {}  # by their own
        self._deferred: tuple[list[Tensor | RowGradient | None], float | None] | None = None
        self._compiled_update = compile_function(super()._update)

    def _start(self, model: Module, optimizer: Optimizer) -> Role:
        self._optimizer = optimizer
        for parameter in self._optimizer._params():
            if parameter.device.type != "cpu":
                raise ValueError(
                    f"hogwild: workers share the host's memory, but a parameter is on "
                    f"{parameter.device}; use the CPU, or parameter-server with worker_groups"
                )
        rank = self.group.rank
        return Role(self.group, rank, (1.0,) * self.group.size, team=range(rank, rank + 1))

    def _spread(self) -> None:
        if self.group.size == 1:
            return
        machine = self.group.machine
        self._parameters = self._optimizer._params()
        self._own = [parameter._storage for parameter in self._parameters]
        if new := [x for x in dict.fromkeys(self._own) if x not in self._shared]:
            arrays = shared_like(machine, [_array_of(x) for x in new])
            self._shared |= {x: Storage(None, y) for x, y in zip(new, arrays, strict=True)}
        self._shared = {own: self._shared[own] for own in self._own}
        for shared in self._shared.values():
            shared.is_pinned = True
        if machine.rank == 0:
            for own, shared in self._shared.items():
                _array_of(shared)[...] = own.array
        machine.barrier()
        self._move_to([self._shared[own] for own in self._own])

    def _update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """Compiled, the update is a program of its own, which writes each element as it reads it.

        Within the step's, new weights may be made by their gradient's product and copied in at
        the end, over whatever other workers have done meanwhile.
        """
        if not mode.eager:
            self._deferred = [x.grad for x in optimizer._params()], max_grad_norm
        else:
            super()._update(optimizer, max_grad_norm)

    def _after_step(self, step: int) -> None:
        if self._deferred:
            (grads, max_grad_norm), self._deferred = self._deferred, None
            for parameter, grad in zip(self._optimizer._params(), grads, strict=True):
                parameter.grad = grad
            self._compiled_update(self._optimizer, max_grad_norm)
            self._optimizer.zero_grad()
        if self.group.size == 1:
            return
        if len(self._optimizer._params()) > len(self._parameters):  # the optimizer has a new group
            self._gather()
            self._spread()
        elif step % self._every == 0:
            self._average_machines(is_quiet=False)

    def _gather(self) -> None:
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
            parameter._storage, parameter._cached = storage, None

    @functools.cached_property
    def _leaders(self) -> Group | None:
        is_leader = self.group.machine.rank == 0
        group = self.group.split(int(is_leader))
        return group if is_leader else None


def _array_of(storage: Storage) -> Array:
    assert isinstance(storage.array, np.ndarray)
    return storage.array
