"""Looking rows up in a table."""

from __future__ import annotations

from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.primitives.indexed import GATHER, check_index


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient."""
    indices = check_index(node_of(input), weight.shape[0], "embedding: index")
    rows = wrap(GATHER(node_of(weight), indices))
    if padding_idx is None:
        return rows
    return where((input == padding_idx % weight.shape[0]).unsqueeze(-1), rows.detach(), rows)
