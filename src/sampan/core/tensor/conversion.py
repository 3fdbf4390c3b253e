"""Methods that move a tensor to another dtype or device."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from sampan.core.device import Device
from sampan.core.tensor.base import TensorBase, wrap
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.primitives import elementwise as ew

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


class Conversion(TensorBase):
    def to(self, device: str | Device | DType | None = None, dtype: DType | None = None) -> Tensor:
        """This tensor on a device, in a dtype, or both: itself if nothing changes."""
        if isinstance(device, DType):
            device, dtype = None, device
        if device is not None:
            Device(device)
        if dtype is None or dtype is self.dtype:
            return cast("Tensor", self)
        return wrap(ew.cast(self._read(), dtype))

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def float(self) -> Tensor:
        return self.to(dtypes.float32)

    def double(self) -> Tensor:
        return self.to(dtypes.float64)

    def int(self) -> Tensor:
        return self.to(dtypes.int32)

    def long(self) -> Tensor:
        return self.to(dtypes.int64)

    def bool(self) -> Tensor:
        return self.to(dtypes.bool_)
