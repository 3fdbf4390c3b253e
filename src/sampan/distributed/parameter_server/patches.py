"""Some of a tensor's elements: all of them, or certain rows. Gradients and weights travel so."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.creation import from_numpy
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.core.tensor.sparse import RowGradient
from sampan.distributed.parameter_server.pieces import Piece
from sampan.ir.node import Array

# The whole, or ascending indices without repeats and a row for each
Patch: TypeAlias = Tensor | tuple[Tensor, Tensor]


def as_patch(grad: Tensor | RowGradient) -> Patch:
    """A gradient on the host, without the rows of zeros that stand for repeated lookups."""
    if not isinstance(grad, RowGradient):
        return grad.cpu()
    indices = _host(grad.indices).astype(np.int64)
    is_last = np.diff(indices, append=-1) != 0
    return from_numpy(indices[is_last]), from_numpy(_host(grad.rows)[is_last])


def within(patch: Patch, piece: Piece) -> Patch:
    """What falls in `piece`, whose first row is then row 0."""
    if isinstance(patch, Tensor):
        return piece.of(patch)
    if piece.rows is None:
        return patch
    indices, rows = patch
    first, last = np.searchsorted(_host(indices), [piece.rows.start, piece.rows.stop]).tolist()
    return indices[first:last] - piece.rows.start, rows[first:last]


def summed(patches: Sequence[Patch], shape: tuple[int, ...]) -> Tensor | RowGradient:
    """The gradient that these add up to, in the order given. It may take the first one's memory."""
    sparse = [x for x in patches if isinstance(x, tuple)]
    if not sparse:
        total, *others = (x for x in patches if isinstance(x, Tensor))
        for other in others:
            np.add(_host(total), _host(other), out=_host(total))
        return total
    if len(sparse) < len(patches):
        dense = [x if isinstance(x, Tensor) else RowGradient(*x, shape).to_dense() for x in patches]
        return summed(dense, shape)
    used = union([indices for indices, _ in sparse])
    rows = np.zeros((len(used), *shape[1:]), sparse[0][1].dtype.numpy)
    for indices, values in sparse:
        rows[np.searchsorted(_host(used), _host(indices))] += _host(values)
    return RowGradient(used, from_numpy(rows), shape)


def union(indices: Sequence[Tensor]) -> Tensor:
    return from_numpy(functools.reduce(np.union1d, map(_host, indices)))


@no_grad()
def write(parameter: Tensor, piece: Piece, patch: Patch) -> None:
    """Overwrite what `patch` covers of a piece."""
    if isinstance(patch, Tensor):
        piece.of(parameter).copy_(patch)
    elif len(patch[0]):
        indices = patch[0] + (piece.rows.start if piece.rows else 0)
        parameter._write_rows(*(node_of(x.to(parameter.device)) for x in (indices, patch[1])))


def _host(tensor: Tensor) -> Array:
    return tensor._array("a parameter server")
