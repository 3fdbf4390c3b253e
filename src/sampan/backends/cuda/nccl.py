"""Collectives between CUDA devices. This uses nccl4py's plain bindings, which take addresses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from nccl.bindings import nccl

from sampan.backends.cuda.backend import CudaBackend
from sampan.ir.dtypes import DType

_SUM = 0  # as in nccl.h, and so are the types
_TYPES = {
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
_BYTE = _TYPES["uint8"]


def version() -> int:
    """This is the first call that needs NCCL's library."""
    return int(nccl.get_version())


def new_id() -> bytes:
    """What one rank makes, and gives to all, for them to find each other by."""
    return bytes(nccl.get_unique_id())


class Communicator:
    """It lasts as long as the process. Its methods add work to a stream, and wait for nothing."""

    def __init__(self, backend: CudaBackend, unique_id: bytes, rank: int, size: int) -> None:
        """This returns once all ranks have called it."""
        self.backend = backend
        with backend.in_use():
            self._handle = nccl.comm_init_rank_scalable(size, rank, 1, bytearray(unique_id), 0)

    def sum(self, source: int, out: int, shape: tuple[int, ...], dtype: DType, stream: int) -> None:
        if count := math.prod(shape):
            nccl.all_reduce(source, out, count, _TYPES[dtype.name], _SUM, self._handle, stream)

    def gather(
        self,
        lengths: Sequence[int],
        source: int,
        out: int,
        shape: tuple[int, ...],
        dtype: DType,
        stream: int,
    ) -> None:
        """Join the ranks' parts, which have those `lengths` along their first axis."""
        sizes = [length * math.prod(shape[1:]) * dtype.itemsize for length in lengths]
        if min(sizes) == max(sizes) > 0:
            nccl.all_gather(source, out, sizes[0], _BYTE, self._handle, stream)
            return
        # NCCL has no gather of unequal parts, but runs a group of broadcasts as one operation.
        nccl.group_start()
        try:
            starts = itertools.accumulate(sizes, initial=out)
            for root, (size, start) in enumerate(zip(sizes, starts, strict=False)):
                if size:
                    nccl.broadcast(source, start, size, _BYTE, root, self._handle, stream)
        finally:
            nccl.group_end()
