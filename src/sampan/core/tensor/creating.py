"""Methods that make a new tensor of this one's dtype, on its device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from sampan.core.promotion import as_shape
from sampan.core.tensor.base import TensorBase

if TYPE_CHECKING:
    from sampan.core.creation import Options
    from sampan.core.tensor import Tensor


class Creating(TensorBase):
    def new_full(
        self, size: Sequence[int], fill_value: float, **options: Unpack[Options]
    ) -> Tensor:
        from sampan.core import creation  # which is built on this class

        return creation.full(size, fill_value, **creation.like(self, options))

    def new_zeros(self, *size: Any, **options: Unpack[Options]) -> Tensor:
        return self.new_full(as_shape(size), 0, **options)  # type: ignore[arg-type]

    def new_ones(self, *size: Any, **options: Unpack[Options]) -> Tensor:
        return self.new_full(as_shape(size), 1, **options)  # type: ignore[arg-type]

    def new_tensor(self, data: Any, **options: Unpack[Options]) -> Tensor:
        from sampan.core import creation

        return creation.tensor(data, **creation.like(self, options))
