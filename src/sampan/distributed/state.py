"""Making tensors and nested state alike on all ranks, outside any compiled step."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.creation import from_numpy
from sampan.core.tensor import Tensor
from sampan.distributed.group import Group
from sampan.formats.nested import pack, unpack
from sampan.ir import dtypes
from sampan.ir.node import Array


def broadcast_state(group: Group, state: Any, root: int = 0) -> Any:
    """The root's `state`, which may hold whatever a checkpoint can. Others get it on the CPU."""
    if group.size == 1:
        return state
    tensors, packed = pack(state if group.rank == root else None)
    forms = {name: (x.dtype.name, x.shape) for name, x in tensors.items()}
    forms, packed = group.broadcast_value((forms, packed), root)
    for name, (dtype, shape) in forms.items():
        if group.rank == root:
            group.broadcast(_values(tensors[name]), root)
        else:
            array = np.empty(shape, dtypes.BY_NAME[dtype].numpy)
            group.broadcast(array, root)
            tensors[name] = from_numpy(array)
    return state if group.rank == root else unpack(tensors, packed)


def gather_states(group: Group, state: Any) -> list[Any]:
    """Every rank's `state`, on every rank. This suits small ones: tensors travel as JSON."""
    tensors, packed = pack(state)
    arrays = pack({name: _values(x) for name, x in tensors.items()})[1]
    return [
        unpack({name: from_numpy(x) for name, x in unpack({}, their_arrays).items()}, theirs)
        for their_arrays, theirs in group.gather_values((arrays, packed))
    ]


@no_grad()
def average_(group: Group, tensors: Iterable[Tensor], weight: float) -> None:
    """Overwrite each tensor with the ranks' mean, under weights that sum to 1.

    One that is alike everywhere stays exactly as it is, and one of integers becomes rank 0's.
    """
    tensors = list(tensors)
    if group.size == 1 or not tensors:
        return
    checksums = np.array([zlib.crc32(_values(x).tobytes()) for x in tensors], np.int64)
    everyones = np.stack(group.gather(checksums))  # (ranks, tensors)
    for position in np.flatnonzero((everyones != checksums).any(axis=0)):
        tensor = tensors[position]
        values = _values(tensor)
        if tensor.is_floating_point():
            values[...] = group.sum(np.array(values.astype(np.float64) * weight))
        else:
            group.broadcast(values)
        tensor.copy_(from_numpy(values))


def _values(tensor: Tensor) -> Array:
    return np.asarray(tensor.detach().numpy(), order="C")
