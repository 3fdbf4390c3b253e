"""Class numbers as vectors."""

from __future__ import annotations

from sampan.core.context import TraceError, context
from sampan.core.creation import arange
from sampan.core.deferred.calls import recorded
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.primitives.indexed import check_index


@recorded
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Int64 vectors along a new last dimension. By default, the largest class is the last."""
    if num_classes < 0:
        if context.trace:
            raise TraceError("one_hot: give num_classes; a compiled shape cannot depend on values")
        num_classes = int(tensor.max().item()) + 1
    labels = wrap(check_index(node_of(tensor), num_classes, "one_hot: class"))
    return (labels.unsqueeze(-1) == arange(num_classes, device=labels.device)).long()
