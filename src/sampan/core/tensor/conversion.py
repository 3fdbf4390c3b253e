"""Methods that move a tensor to another dtype or device."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, cast

from sampan.core.deferred.calls import recorded_methods
from sampan.core.device import Device, place_for
from sampan.core.promotion import as_dtype
from sampan.core.tensor.base import TensorBase, wrap
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.primitives import elementwise as ew

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


@recorded_methods
class Conversion(TensorBase):
    def to(
        self,
        device: str | Device | DType | TensorBase | None = None,
        dtype: DType | None = None,
        non_blocking: builtins.bool = False,
    ) -> Tensor:
        """This tensor on a device, in a dtype, or both, or like another: itself if nothing changes.

        An upload never waits for the device and a download always does, whatever `non_blocking` is.
        """
        if isinstance(device, DType | builtins.type):
            device, dtype = None, device
        elif isinstance(device, TensorBase):
            dtype, device = dtype or device.dtype, device.device
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        node = self._read()
        place = node.place if device is None else place_for(device)
        if place is node.place and dtype is self.dtype:
            return cast("Tensor", self)
        if dtype.itemsize < self.dtype.itemsize:  # it travels in the narrower type
            return wrap(ew.moved(ew.cast(node, dtype), place), self)
        return wrap(ew.cast(ew.moved(node, place), dtype), self)

    def type(self, dtype: DType) -> Tensor:
        return self.to(dtype=dtype)

    def type_as(self, other: TensorBase) -> Tensor:
        return self.to(other)

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def cuda(self, device: builtins.int | None = None) -> Tensor:
        return self.to(Device("cuda", device))

    def float(self) -> Tensor:
        return self.to(dtypes.float32)

    def half(self) -> Tensor:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Tensor:
        return self.to(dtypes.bfloat16)

    def double(self) -> Tensor:
        return self.to(dtypes.float64)

    def int(self) -> Tensor:
        return self.to(dtypes.int32)

    def long(self) -> Tensor:
        return self.to(dtypes.int64)

    def bool(self) -> Tensor:
        return self.to(dtypes.bool_)
