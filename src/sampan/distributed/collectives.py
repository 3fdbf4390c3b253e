"""Collectives on tensors, which work eagerly, compiled and in a scan's cell, on every device.

Every rank of the group makes the same calls in the same order. The gradients suit partitioned
layers, where all ranks compute one loss: a value that is the same on every rank has its whole
gradient on every rank. Then `all_reduce` and `replicated` are each other's gradient, and so are
`all_gather` and `own_part`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.recording import recorded
from sampan.distributed.group import Group
from sampan.distributed.nccl import communicator_of
from sampan.distributed.polling import Pending, poller
from sampan.ir import dtypes, external
from sampan.ir.node import Array, Node, Place, per_input
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import moved
from sampan.ir.primitives.views import CUSTOM
from sampan.ir.sizes import Shape, describe, numel


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of all ranks' tensors. Each gets the gradient of the sum as it is."""
    return wrap(_summed(node_of(x), group))


def replicated(x: Tensor, group: Group) -> Tensor:
    """`x`, which all ranks have and each uses in its own way, so their gradients are summed."""
    return wrap(_replicated(node_of(x), group))


def all_gather(x: Tensor, group: Group, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """All ranks' tensors joined along `dim`. Each gets its own part of the gradient.

    `sizes` has every rank's size along `dim`, if they differ.
    """
    node, axis = node_of(x), axis_of("all_gather", dim, x.ndim)
    lengths = (int(x.shape[axis]),) * group.size if sizes is None else tuple(sizes)
    if len(lengths) != group.size or lengths[group.rank] != x.shape[axis]:
        raise ValueError(
            f"all_gather: sizes {lengths} must have an entry for each of {group.size} ranks, and "
            f"that of rank {group.rank} must be dimension {dim} of its shape {describe(x.shape)}"
        )
    return wrap(_gathered(node, group, axis, lengths))


def own_part(x: Tensor, group: Group, dim: int, sizes: Sequence[int]) -> Tensor:
    """This rank's part of a tensor that all ranks have. The parts' gradients are gathered."""
    node, axis = node_of(x), axis_of("own_part", dim, x.ndim)
    if len(sizes) != group.size or sum(sizes) != x.shape[axis]:
        raise ValueError(
            f"own_part: sizes {tuple(sizes)} must have an entry for each of {group.size} ranks, "
            f"and add up to dimension {dim} of shape {describe(x.shape)}"
        )
    return wrap(_own_part(node, group, axis, tuple(sizes)))


def start_sum(tensors: Sequence[Tensor], group: Group) -> StartedSum:
    """Begin to sum tensors of one dtype over the ranks, as one bucket. No gradient flows through.

    Compiled, a start runs as soon as its tensors are ready and the starts and waits that were
    made before it have run. So start all buckets, in the order in which they become ready,
    before waiting for the first. Each addition of 16-bit floats rounds to 16 bits.
    """
    kinds = sorted({x.dtype.name for x in tensors})
    if len(kinds) != 1:
        raise TypeError(f"start_sum: needs tensors of one dtype, but got {kinds or 'none'}")
    bucket = node_of(_joined(list(tensors)))
    return StartedSum(
        _start_sum(bucket, _BackgroundSum(group)), [x.shape for x in tensors], bucket.place
    )


class StartedSum:
    """Sums that are under way."""

    def __init__(self, started: Node, shapes: list[Shape], place: Place) -> None:
        self._started = started
        self._shapes = shapes
        self._place = place

    def wait(self) -> list[Tensor]:
        """A sum for each tensor. Call it once, in the compiled function that made the start."""
        return _split(wrap(moved(external.wait(self._started), self._place)), self._shapes)


def with_gradient(value: Node, x: Node, adjoint: Callable[[Node], Node]) -> Node:
    """`value`, which is a linear function of `x`."""
    return CUSTOM(value, x, rule=per_input(None, lambda grad, *nodes, rule: adjoint(grad)))


@dataclass(frozen=True)
class _Collective(external.ExternalCall):
    group: Group

    def begin(self, x: Node, shape: Shape) -> Node:
        """Ranks must agree on the road, so with NCCL a tensor on the host goes by the GPU too."""
        nccl = communicator_of(self.group)
        return external.start(self, moved(x, nccl.backend) if nccl else x, shape, x.dtype)

    def wait(self, handle: Pending) -> None:
        handle.wait()


@dataclass(frozen=True)
class _Sum(_Collective):
    works_in_place = True

    def start(self, source: Array, destination: Array) -> Pending:
        return self.group._start_sum(source, destination)

    def enqueuer(self) -> external.Enqueue | None:
        nccl = communicator_of(self.group)
        return nccl.sum if nccl else None

    def __str__(self) -> str:
        return "all-reduce"


@dataclass(frozen=True)
class _BackgroundSum(_Sum):
    """One whose wait comes much later."""

    def start(self, source: Array, destination: Array) -> Pending:
        pending = super().start(source, destination)
        if self.group.size > 1 and (thread := poller()):
            thread.adopt(pending)
        return pending

    def wait(self, handle: Pending) -> None:
        if self.group.size > 1 and (thread := poller()):
            thread.wait(handle)
        else:
            handle.wait()


@dataclass(frozen=True)
class _Gather(_Collective):
    lengths: tuple[int, ...]  # of each rank's first axis

    def start(self, source: Array, destination: Array) -> Pending:
        width = math.prod(source.shape[1:])
        return self.group._start_gather(source, destination, [n * width for n in self.lengths])

    def enqueuer(self) -> external.Enqueue | None:
        nccl = communicator_of(self.group)
        return functools.partial(nccl.gather, self.lengths) if nccl else None

    def __str__(self) -> str:
        return "all-gather"


@recorded
def _joined(tensors: list[Tensor]) -> Tensor:
    parts = [views.reshape(views.detach(node_of(x)), (x.numel(),)) for x in tensors]
    return wrap(views.concat(parts, 0) if len(parts) > 1 else parts[0])


@recorded
def _split(bucket: Tensor, shapes: list[Shape]) -> list[Tensor]:
    whole, sizes = node_of(bucket), [numel(shape) for shape in shapes]
    places = zip(itertools.accumulate([0, *sizes]), sizes, shapes, strict=False)
    return [wrap(views.reshape(views.narrow(whole, 0, at, n), x)) for at, n, x in places]


def _start_sum(x: Node, call: _Sum) -> Node:
    if x.dtype is dtypes.bool_:
        raise TypeError("booleans cannot be summed over ranks; convert them to integers")
    return call.begin(x, x.shape)


def _summed(x: Node, group: Group) -> Node:
    if group.size == 1:
        return x
    total = moved(external.wait(_start_sum(views.detach(x), _Sum(group))), x.place)
    return with_gradient(total, x, lambda grad: _replicated(grad, group))


def _replicated(x: Node, group: Group) -> Node:
    return with_gradient(views.detach(x), x, lambda grad: _summed(grad, group))


def _gathered(x: Node, group: Group, axis: int, lengths: tuple[int, ...]) -> Node:
    if group.size == 1:
        return x
    order = (axis, *(other for other in range(x.ndim) if other != axis))
    part = views.permute(views.detach(x), order)
    shape = (sum(lengths), *part.shape[1:])
    whole = moved(external.wait(_Gather(group, lengths).begin(part, shape)), x.place)
    whole = views.permute(whole, views.inverse_order(order))
    return with_gradient(whole, x, lambda grad: _own_part(grad, group, axis, lengths))


def _own_part(x: Node, group: Group, axis: int, lengths: tuple[int, ...]) -> Node:
    part = views.narrow(views.detach(x), axis, sum(lengths[: group.rank]), lengths[group.rank])
    return with_gradient(part, x, lambda grad: _gathered(grad, group, axis, lengths))
