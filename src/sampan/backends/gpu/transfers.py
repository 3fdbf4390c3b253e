"""Making arrays on a GPU, and moving them there and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from sampan.backends.gpu.array import GpuArray
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Contents
from sampan.ir.sizes import Shape, describe, example, numel

if TYPE_CHECKING:
    from sampan.backends.gpu.backend import GpuBackend

_ALIGNMENT = 256  # bytes, as vendors' libraries like it
_PACKED_BYTES = 1 << 21  # a larger array goes by itself, which spares it a copy on the host
_REMEMBERED_ARRANGEMENTS = 1024

# An array's dtype and shape, and the shape of what is sent of it
_Form: TypeAlias = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]


class _Parcel(NamedTuple):
    dtype: DType
    stored: np.dtype[Any]
    start: int  # in bytes
    is_packed: bool
    layout: Layout


class Transfers:
    def __init__(self, backend: GpuBackend) -> None:
        self._backend = backend
        self._hardware = backend.driver.hardware
        self._arrange = functools.lru_cache(_REMEMBERED_ARRANGEMENTS)(self._arrangement)

    def require_supported(self, shape: Shape, dtype: DType) -> None:
        """Without float64, single values such as an optimizer's settings are held as float32."""
        if self._hardware.stored(dtype) is not dtype and example(numel(shape)) > 1:
            raise TypeError(
                f"{self._backend} has no {dtype.name}, which a tensor of shape {describe(shape)} "
                "needs; convert it with float(), or work on it on the CPU, outside any function "
                "that is compiled for the device"
            )

    def empty(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        self.require_supported(shape, dtype)
        with self._backend.lock:
            block = self._backend.pool.take(math.prod(shape) * dtype.itemsize)
        return GpuArray(self._backend, block, Layout.contiguous(shape), dtype)

    def resident(self, arrays: Sequence[Contents], for_one_run: bool = False) -> list[GpuArray]:
        """`arrays` on this device. Small ones that are elsewhere come in one copy. Nothing waits.

        Copies `for_one_run` go to the same place each time, so hold the lock until the run starts.
        """
        absent = {
            position: np.asarray(array)
            for position, array in enumerate(arrays)
            if not (type(array) is GpuArray and array.place is self._backend)
        }
        found: list[GpuArray] = list(arrays)  # type: ignore[arg-type]
        if absent:
            uploaded = self._upload(list(absent.values()), for_one_run)
            for position, array in zip(absent, uploaded, strict=True):
                found[position] = array
        return found

    def download(self, array: GpuArray) -> Array:
        """Of an array in C order."""
        result = np.empty(array.shape, self._hardware.stored(array.element).numpy)
        if result.size:
            driver = self._backend.driver
            with self._backend.in_use():
                raw = result.reshape(-1).view(np.uint8)
                driver.download(raw, array.block.handle, array.offset * result.itemsize)()
        return result

    def _upload(self, arrays: list[Array], for_one_run: bool) -> list[GpuArray]:
        backend, pool = self._backend, self._backend.pool
        distinct = [_without_repeats(array) for array in arrays]
        forms = [(x.dtype, x.shape, sent.shape) for x, sent in zip(arrays, distinct, strict=True)]
        parcels, packed_size, size = self._arrange(*forms)
        packed = np.empty(packed_size, np.uint8)
        pieces = [(packed, 0)] if packed_size else []
        for array, parcel in zip(distinct, parcels, strict=True):
            if parcel.is_packed:
                np.ndarray(array.shape, parcel.stored, packed, parcel.start)[...] = array
            else:
                pieces.append((np.ascontiguousarray(array, parcel.stored), parcel.start))
        with backend.in_use():
            block = pool.scratch("uploads", size) if for_one_run else pool.take(size)
            for piece, start in pieces:
                backend.driver.upload(block.handle, piece, start)
        return [GpuArray(backend, block, parcel.layout, parcel.dtype) for parcel in parcels]

    def _arrangement(self, *forms: _Form) -> tuple[list[_Parcel], int, int]:
        """Where each array lies in one block, the size of the packed ones, and that of all."""
        parcels, packed_size, size = {}, 0, 0
        are_large = [math.prod(sent) * kind.itemsize > _PACKED_BYTES for kind, _, sent in forms]
        for position in sorted(range(len(forms)), key=are_large.__getitem__):
            kind, shape, sent = forms[position]
            dtype, is_packed = dtypes.from_numpy(kind), not are_large[position]
            self.require_supported(sent, dtype)
            stored = self._hardware.stored(dtype)
            start = size + -size % _ALIGNMENT
            size = start + math.prod(sent) * stored.itemsize
            packed_size = size if is_packed else packed_size
            layout = Layout.contiguous(sent, start // stored.itemsize)._replace(shape=shape)
            parcels[position] = _Parcel(dtype, stored.numpy, start, is_packed, layout)
        return [parcels[position] for position in range(len(forms))], packed_size, size


def _without_repeats(array: Array) -> Array:
    """A broadcast travels as its distinct elements."""
    if all(array.strides) or not array.size:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]
