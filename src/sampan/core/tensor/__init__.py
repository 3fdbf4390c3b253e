"""The tensor. Its state is in `base`, and each class below adds one family of methods.

Five modules write theirs as functions, which `methods` collects in `Composed`.
`recording` and `decorators` wrap those methods, and the functions of other layers.
"""

from __future__ import annotations

from typing import Any

from sampan.core.tensor import matrices, pointwise, selection, sparse, statistics  # noqa: F401
from sampan.core.tensor.arithmetic import Arithmetic, Elementary
from sampan.core.tensor.base import TensorBase
from sampan.core.tensor.creation import Creation
from sampan.core.tensor.exchange import Conversion, Exchange
from sampan.core.tensor.gradients import Gradients
from sampan.core.tensor.indexing import Gathering, Indexing
from sampan.core.tensor.inplace import InPlace
from sampan.core.tensor.methods import Composed, complete
from sampan.core.tensor.reductions import Cumulative, Reductions


class Tensor(
    Arithmetic,
    Elementary,
    Indexing,
    Gathering,
    Reductions,
    Cumulative,
    InPlace,
    Gradients,
    Exchange,
    Conversion,
    Creation,
    Composed,
):
    """An array with a dtype, on a device, that can record how it was computed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "make a tensor with sampan.tensor(data), or sampan.zeros(shape) and its like"
        )


TensorBase._public = Tensor
complete(Tensor)
