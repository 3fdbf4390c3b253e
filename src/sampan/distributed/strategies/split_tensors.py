"""Tensors of which each rank holds a share, and which still behave as if they were whole.

Split layers and the optimizer work on the shares. Any other code may go on reading and writing the
whole tensor, as a tied layer, a scan's cell, a penalty or a callback does, at the cost of a gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.context import context
from sampan.core.deferred.tape import current
from sampan.core.storage import Storage, View, overwritten
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import (
    is_variable,
    node_of,
    replace_storage,
    steps_of,
    storage_of,
    wrap,
)
from sampan.core.tensor.gradients import RowGradient, accumulate
from sampan.distributed.collectives import all_gather, own_part
from sampan.distributed.group import Group
from sampan.ir.autodiff import Rows
from sampan.ir.external import outside_loops
from sampan.ir.node import Contents, Node
from sampan.nn import Parameter


@dataclass(frozen=True)
class Cut:
    """How one axis of a tensor is dealt out to the ranks of a group."""

    group: Group
    axis: int
    sizes: tuple[int, ...]  # of each rank's part

    @classmethod
    def even(cls, group: Group, length: int, axis: int) -> Self:
        """The first ranks take one more each, if the length does not divide."""
        least, over = divmod(length, group.size)
        return cls(group, axis, tuple(least + (rank < over) for rank in range(group.size)))

    def stretched(self, length: int) -> Self:
        """The same cut, of an axis that is a whole number of times as long."""
        return replace(self, sizes=tuple(size * length // sum(self.sizes) for size in self.sizes))

    def part(self, whole: Tensor) -> Tensor:
        return own_part(whole, self.group, self.axis, self.sizes)

    def join(self, part: Tensor) -> Tensor:
        return all_gather(part, self.group, self.axis, self.sizes)


class Split(Storage):
    """What stands in for a tensor's storage while its values are spread over a group."""

    __slots__ = ("_flushes", "_gathered_from", "cut", "share", "tensor")

    def __init__(self, tensor: Tensor, cut: Cut) -> None:
        super().__init__(None, None)
        self.place = storage_of(tensor).place
        self.is_pinned = True
        self.tensor = tensor
        self.cut = cut
        self.share = cut.part(tensor.detach()).clone()
        self._gathered_from: Node | None = None  # the version of the share that `node` is of
        self._flushes = 0  # of the tape when that was recorded: a gather runs only once

    @property
    def is_traced(self) -> bool:
        return False

    def spread(self) -> None:
        """Keep this rank's share of the tensor, and let go of the rest."""
        self.share.detach().copy_(self.cut.part(self.tensor.detach()))
        self.share.requires_grad_(self.tensor.requires_grad)
        self.tensor.grad = None
        replace_storage(self.tensor, self)
        if isinstance(self.tensor, Parameter):
            self.tensor.__class__ = SplitParameter

    def gather(self) -> None:
        """Make the tensor an ordinary one again."""
        replace_storage(self.tensor, storage_of(self.cut.join(self.share.detach()).clone()))
        self.forget()
        if isinstance(self.tensor, Parameter):
            self.tensor.__class__ = Parameter

    def forget(self) -> None:
        """Free what the last read gathered."""
        self.node = self._gathered_from = None
        replace_storage(self.tensor, storage_of(self.tensor), steps_of(self.tensor))  # and its node

    def read(self) -> Node:
        version, tape = storage_of(self.share).read(), current.tape
        is_spent = self.node is None or (self.node.entry and self._flushes != tape.flushes)
        if is_spent or version is not self._gathered_from:
            if not (context.trace or tape.steps_open):
                require_all_or_none_read(self.cut.group, is_reading=True)
            with outside_loops():  # the weights are the same in every step of a scan
                self.node = node_of(self.cut.join(self.share.detach()))
            self._gathered_from, self._flushes = version, tape.flushes
        return self.node  # type: ignore[no-any-return]

    @no_grad()
    def write(self, steps: Sequence[View], value: Node) -> None:
        self.share.copy_(self.cut.part(wrap(overwritten(self.read(), steps, value))))

    def store(self, steps: Sequence[View], values: Contents, where: Any = ...) -> None:
        raise RuntimeError("a split table is updated by the Trainer's optimizer, and by no other")


class SplitParameter(Parameter):
    """A parameter while it is spread. Its share keeps its gradient."""

    _storage: Split

    @property
    def requires_grad(self) -> bool:
        return is_variable(self)  # without the gather of a read

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._storage.share.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    @property
    def grad(self) -> Tensor | RowGradient | None:
        grad = self._storage.share.grad
        if isinstance(grad, RowGradient):
            return RowGradient(grad.indices, self._storage.cut.join(grad.rows), self.shape)
        return None if grad is None else self._storage.cut.join(grad)

    @grad.setter
    def grad(self, grad: Tensor | RowGradient | None) -> None:
        if grad is not None:
            raise RuntimeError("the gradient of a split parameter can be set only to None")
        self._storage.share.grad = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.detach().clone(), self.requires_grad)

    def _accumulate(self, grad: Node | Rows) -> None:
        """All ranks of the group have this gradient, so each takes its part without a word."""
        cut, share = self._storage.cut, self._storage.share
        if not isinstance(grad, Rows):
            accumulate(share, node_of(cut.part(wrap(grad))))
        elif cut.axis:
            accumulate(share, Rows(grad.indices, node_of(cut.part(wrap(grad.values)))))
        else:
            raise ValueError(
                "a table that is split by its rows cannot have a sparse gradient; "
                "look it up without sparse=True, or leave its layer whole"
            )


def held(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor: its share, or else all of it."""
    storage = storage_of(tensor)
    return storage.share if isinstance(storage, Split) else tensor


def require_all_or_none_read(group: Group, is_reading: bool) -> None:
    """A rank that read split weights by itself would wait for the others for ever.

    Ranks call this before each read between steps, and once more when the callbacks are done.
    """
    if 0 < group.sum(np.array([is_reading], np.int64))[0] < group.size:
        raise RuntimeError(
            "partition: only some ranks read a split parameter between steps, and that takes all "
            "who hold a share; read or clone() it on every rank, and then use it on one"
        )
