"""The tensor. Its state is in `base`, and each other module here adds one family of methods."""

from __future__ import annotations

from typing import Any

from sampan.core.tensor.arithmetic import Arithmetic
from sampan.core.tensor.base import TensorBase
from sampan.core.tensor.conversion import Conversion
from sampan.core.tensor.creating import Creating
from sampan.core.tensor.cumulative import Cumulative
from sampan.core.tensor.elementary import Elementary
from sampan.core.tensor.exchange import Exchange
from sampan.core.tensor.gathering import Gathering
from sampan.core.tensor.gradients import Gradients
from sampan.core.tensor.indexing import Indexing
from sampan.core.tensor.inplace import InPlace
from sampan.core.tensor.reducing import Reducing


class Tensor(
    Arithmetic,
    Elementary,
    Indexing,
    Gathering,
    Reducing,
    Cumulative,
    InPlace,
    Gradients,
    Exchange,
    Conversion,
    Creating,
):
    """An array with a dtype, on a device, that can record how it was computed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "make a tensor with sampan.tensor(data), or sampan.zeros(shape) and its like"
        )


TensorBase._public = Tensor
