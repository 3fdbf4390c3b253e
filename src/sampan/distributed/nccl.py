"""Which groups exchange tensors straight between their GPUs, rather than through the host."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import storage_of
from sampan.distributed.group import Group
from sampan.extras import install_advice
from sampan.ir.node import Place

if TYPE_CHECKING:
    from sampan.backends.cuda.nccl import Communicator

_communicators: weakref.WeakKeyDictionary[Group, Communicator] = weakref.WeakKeyDictionary()


def communicator_of(group: Group) -> Communicator | None:
    return _communicators.get(group)


def connect(group: Group, parameters: Iterable[Tensor]) -> None:
    """Use NCCL for the group's tensors, if each rank has its parameters on a GPU of its own.

    All ranks call this, those on other devices too, before they trace a collective.
    """
    if group.size == 1:
        return
    place = next((storage_of(x).place for x in parameters), None)
    offers = group.gather_values(_offer(group, place))
    if all(offer and offer["is_connected"] for offer in offers):
        return
    _communicators.pop(group, None)
    if not all(offers):
        return
    problems = [
        f"rank {n} {offer['problem']}" for n, offer in enumerate(offers) if offer["problem"]
    ]
    if len({offer["gpu"] for offer in offers}) < group.size:
        problems = ["NCCL cannot join ranks that share a GPU"]
    if problems:
        if group.rank == 0:
            message = f"tensors go between the GPUs through the host, which is slow: {problems[0]}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return

    from sampan.backends.cuda import nccl
    from sampan.backends.cuda.backend import CudaBackend

    assert isinstance(place, CudaBackend)
    unique_id = bytes.fromhex(group.broadcast_value(None if group.rank else nccl.new_id().hex()))
    _communicators[group] = nccl.Communicator(place, unique_id, group.rank, group.size)


def _offer(group: Group, place: Place) -> dict[str, Any] | None:
    """What a rank tells the others about its CUDA device, if it has one."""
    if not str(place).startswith("cuda"):
        return None
    from sampan.backends.cuda.backend import CudaBackend

    assert isinstance(place, CudaBackend)
    known = communicator_of(group)
    return {
        "gpu": place.driver.uuid,
        "problem": _why_unusable(),
        "is_connected": known is not None and known.backend is place,
    }


def _why_unusable() -> str | None:
    try:
        from sampan.backends.cuda import nccl

        nccl.version()
    except (ImportError, RuntimeError) as error:
        return f"cannot load NCCL ({error}); {install_advice('nccl')}"
    return None
