"""`torch.distributed`, on Sampan's MPI groups, whatever backend a program names.

Each call runs at once and through the host, after all that is deferred. So every rank makes its
exchanges in the program's order, those of `DistributedDataParallel` included.
"""

from __future__ import annotations

import enum
import functools
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.deferred.tape import current
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import array_of
from sampan.core.tensor.creation import from_numpy
from sampan.distributed import rendezvous
from sampan.distributed.group import Group, Link
from sampan.distributed.polling import Pending, wait_for
from sampan.ir.node import Array

__all__ = [
    *("Backend", "GroupMember", "ProcessGroup", "ReduceOp", "Work", "group"),
    *("destroy_process_group", "init_process_group", "new_group", "is_initialized"),
    *("get_backend", "get_default_backend_for_device", "get_rank", "get_world_size"),
    *("is_available", "is_gloo_available", "is_mpi_available", "is_nccl_available"),
    *("is_torchelastic_launched", "barrier", "broadcast", "all_reduce", "reduce"),
    *("all_gather", "all_gather_into_tensor", "gather", "scatter"),
    *("reduce_scatter", "reduce_scatter_tensor", "send", "recv", "isend", "irecv"),
    *("all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"),
]

_USUAL_TIMEOUT = timedelta(minutes=30)  # PyTorch's


class Backend(str):
    GLOO, MPI, NCCL = "gloo", "mpi", "nccl"


class ReduceOp(enum.Enum):
    SUM = "add"  # NumPy's names
    AVG = "mean"
    PRODUCT = "multiply"
    MIN = "minimum"
    MAX = "maximum"
    BAND = "bitwise_and"
    BOR = "bitwise_or"
    BXOR = "bitwise_xor"


class ProcessGroup:
    """The workers that have these `ranks` in the whole job."""

    def __init__(self, members: Group, ranks: Sequence[int], backend: str) -> None:
        self.members, self.ranks, self.backend = members, list(ranks), backend
        self.link = Link.among(members)

    def rank(self) -> int:
        return self.members.rank

    def size(self) -> int:
        return self.members.size

    def position_of(self, rank: int) -> int:
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in this group, which has the ranks {self.ranks}")
        return self.ranks.index(rank)


class GroupMember:
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER = -100  # what `new_group` gives the ranks that it leaves out


group = GroupMember


class Work:
    """What an asynchronous call returns. A collective has finished by then, a message may not."""

    def __init__(
        self, pending: Pending | None = None, then: Callable[[], None] | None = None
    ) -> None:
        self._pending, self._then = pending or Pending(), then

    def is_completed(self) -> bool:
        return bool(self._pending.is_done()) and self.wait()

    def wait(self) -> bool:
        self._pending.wait()
        then, self._then = self._then, None
        if then:
            then()
        return True


def is_available() -> bool:
    return True


is_gloo_available = is_mpi_available = is_nccl_available = is_available  # MPI serves for each


def is_initialized() -> bool:
    return GroupMember.WORLD is not None


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def get_default_backend_for_device(device: object) -> str:
    return Backend.NCCL if str(device).startswith("cuda") else Backend.GLOO


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: object = None,
) -> None:
    """Join the job. The launcher has connected its workers, so `init_method` has nothing to do."""
    if is_initialized():
        raise ValueError("init_process_group was called twice; call destroy_process_group first")
    everyone = rendezvous.world()
    size = world_size if world_size >= 0 else int(os.environ.get("WORLD_SIZE", everyone.size))
    if size != everyone.size:
        raise RuntimeError(
            f"init_process_group: the program wants {size} workers, and this job has "
            f"{everyone.size}; start it with `sampan run --workers {size}`, or under mpiexec"
        )
    if rank not in (-1, everyone.rank):
        raise RuntimeError(
            f"init_process_group: rank is {rank}, but the launcher made this worker "
            f"rank {everyone.rank}; give int(os.environ['RANK'])"
        )
    if rendezvous.watchdog and not os.environ.get("SAMPAN_HANG_TIMEOUT"):
        seconds = (timeout or _USUAL_TIMEOUT).total_seconds()
        rendezvous.watchdog.timeout = max(seconds, rendezvous.SHORTEST_TIMEOUT)
    GroupMember.WORLD = ProcessGroup(everyone, range(size), backend or Backend.GLOO)


def destroy_process_group(group: Any = None) -> None:
    current.tape.flush()  # others may be waiting for this worker's last gradients
    if group in (None, GroupMember.WORLD):
        GroupMember.WORLD = None


def new_group(ranks: Iterable[int] | None = None, backend: str | None = None) -> Any:
    """Every worker of the job calls this, whether or not it is among `ranks`."""
    everyone = resolved(None)
    ranks = everyone.ranks if ranks is None else sorted(set(map(everyone.position_of, ranks)))
    current.tape.flush()
    members = everyone.members.split(int(everyone.rank() in ranks))
    if everyone.rank() not in ranks:
        return GroupMember.NON_GROUP_MEMBER
    return ProcessGroup(members, ranks, backend or everyone.backend)


def resolved(group: ProcessGroup | None) -> ProcessGroup:
    if (found := group or GroupMember.WORLD) is None:
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    return found


def get_rank(group: Any = None) -> int:
    return -1 if group == GroupMember.NON_GROUP_MEMBER else resolved(group).rank()


def get_world_size(group: Any = None) -> int:
    return -1 if group == GroupMember.NON_GROUP_MEMBER else resolved(group).size()


def get_backend(group: Any = None) -> str:
    return resolved(group).backend


def _collective(function: Callable[..., Any]) -> Callable[..., Any]:
    """It gets a resolved `group`, and is skipped by workers outside that."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    position = names.index("group")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs |= dict(zip(names[position:], args[position:], strict=False))
        if kwargs.get("group") == GroupMember.NON_GROUP_MEMBER:
            return None
        kwargs["group"] = resolved(kwargs.get("group"))
        current.tape.flush()
        result = function(*args[:position], **kwargs)
        return Work() if kwargs.get("async_op") else result

    return call


_WORLD: Any = None  # the default of `group`, which `_collective` replaces


@_collective
def barrier(group: ProcessGroup = _WORLD, async_op: bool = False, device_ids: Any = None) -> None:
    group.members.barrier()


@_collective
def broadcast(
    tensor: Tensor, src: int, group: ProcessGroup = _WORLD, async_op: bool = False
) -> None:
    group.members.broadcast(values := _values(tensor), group.position_of(src))
    if group.rank() != group.position_of(src):
        _fill(tensor, values)


@_collective
def all_reduce(
    tensor: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    _fill(tensor, _reduced(_values(tensor), op, group))


@_collective
def reduce(
    tensor: Tensor,
    dst: int,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    total = _reduced(_values(tensor), op, group)
    if group.rank() == group.position_of(dst):
        _fill(tensor, total)


@_collective
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    totals = [_reduced(_values(x), op, group) for x in _one_each(input_list, group)]
    _fill(output, totals[group.rank()])


@_collective
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    _fill(output, _reduced(_values(input), op, group).reshape(group.size(), -1)[group.rank()])


@_collective
def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    for target, part in zip(_one_each(tensor_list, group), _gathered(tensor, group), strict=True):
        _fill(target, part)


@_collective
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    _fill(output_tensor, np.concatenate(_gathered(input_tensor, group)))


@_collective
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int = 0,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    parts = _gathered(tensor, group)
    if group.rank() == group.position_of(dst):
        for target, part in zip(_one_each(gather_list, group), parts, strict=True):
            _fill(target, part)


@_collective
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int = 0,
    group: ProcessGroup = _WORLD,
    async_op: bool = False,
) -> None:
    is_source = group.rank() == group.position_of(src)
    parts = list(map(_values, _one_each(scatter_list, group))) if is_source else None
    _fill(tensor, _object_of(src, parts, group)[group.rank()])


@_collective
def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup = _WORLD) -> None:
    _one_each(object_list, group)[:] = _objects(obj, group)


@_collective
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int = 0,
    group: ProcessGroup = _WORLD,
) -> None:
    objects = _objects(obj, group)
    if group.rank() == group.position_of(dst):
        _one_each(object_gather_list, group)[:] = objects


@_collective
def broadcast_object_list(
    object_list: list[Any], src: int = 0, group: ProcessGroup = _WORLD, device: Any = None
) -> None:
    objects = _object_of(src, object_list, group)
    if group.rank() != group.position_of(src):
        object_list[:] = objects


@_collective
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int = 0,
    group: ProcessGroup = _WORLD,
) -> None:
    objects = _one_each(_object_of(src, scatter_object_input_list, group), group)
    scatter_object_output_list[0] = objects[group.rank()]


@_collective
def isend(tensor: Tensor, dst: int, group: ProcessGroup = _WORLD, tag: int = 0) -> Work:
    return Work(group.link.start_send(_values(tensor), group.position_of(dst), tag))


@_collective
def irecv(tensor: Tensor, src: int, group: ProcessGroup = _WORLD, tag: int = 0) -> Work:
    values = _values(tensor)
    pending = group.link.start_receive(values, group.position_of(src), tag)
    return Work(pending, lambda: _fill(tensor, values))


@_collective
def send(tensor: Tensor, dst: int, group: ProcessGroup = _WORLD, tag: int = 0) -> None:
    isend(tensor, dst, group, tag).wait()


@_collective
def recv(tensor: Tensor, src: int | None = None, group: ProcessGroup = _WORLD, tag: int = 0) -> int:
    """Returns the sender, which without `src` may be any worker."""
    source = None if src is None else group.position_of(src)
    message = wait_for(lambda: group.link.probe(source, tag))
    if message.nbytes != (nbytes := tensor.numel() * tensor.dtype.itemsize):
        raise ValueError(f"recv: {message.nbytes} bytes were sent to a tensor that holds {nbytes}")
    irecv(tensor, sender := group.ranks[message.source], group, tag).wait()
    return sender


def _values(tensor: Tensor) -> Array:
    return np.array(array_of(tensor, "a collective"), order="C")


@no_grad()
def _fill(tensor: Tensor, values: Array) -> None:
    if values.size != tensor.numel() or values.dtype != tensor.dtype.numpy:
        raise ValueError(
            f"a collective gave {values.size} values of {values.dtype.name} for a tensor that "
            f"holds {tensor.numel()} of {tensor.dtype.name}"
        )
    tensor.copy_(from_numpy(values.reshape(tensor.shape)))


def _one_each(items: Any, group: ProcessGroup) -> Any:
    if items is None or len(items) != group.size():
        raise ValueError(f"a collective needs a list with an item for each of {group.size()} ranks")
    return items


def _reduced(values: Array, op: ReduceOp, group: ProcessGroup) -> Array:
    if op is ReduceOp.AVG:
        total = _reduced(values, ReduceOp.SUM, group)
        return np.asarray(total / group.size()).astype(values.dtype)
    if op is ReduceOp.SUM and values.dtype != np.bool_:
        return group.members.sum(values)
    return functools.reduce(getattr(np, op.value), group.members.gather(values.reshape(-1)))


def _gathered(tensor: Tensor, group: ProcessGroup) -> list[Array]:
    return group.members.gather(_values(tensor).reshape(-1))


def _objects(own: Any, group: ProcessGroup) -> list[Any]:
    """Every worker's. They travel as pickles, as in PyTorch."""
    pickles = group.members.gather(np.frombuffer(pickle.dumps(own), np.uint8))
    return [pickle.loads(x.tobytes()) for x in pickles]


def _object_of(src: int, own: Any, group: ProcessGroup) -> Any:
    position = group.position_of(src)
    return _objects(own if group.rank() == position else None, group)[position]
