"""Layers that look rows up in a table."""

from __future__ import annotations

from typing import Unpack

from sampan.core.creation import randn
from sampan.core.tensor import Tensor
from sampan.nn.functional.embeddings import check_bag_mode, embedding, embedding_bag, padding_row
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import Parameter


class _Table(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.sparse = sparse
        table = randn(num_embeddings, embedding_dim)
        if padding_idx is not None:
            table[padding_row(padding_idx, num_embeddings)] = 0
        self.weight = Parameter(table)
        self._place(placement)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}" + ", sparse=True" * self.sparse


class Embedding(_Table):
    """With `sparse`, an optimizer updates only the rows that a step has looked up."""

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx, sparse=self.sparse)


class EmbeddingBag(_Table):
    """The sum, mean or maximum of each bag of rows. See `functional.embedding_bag`.

    In mode "sum" it is a linear layer for a sparse vector: a binary one is given as its indices,
    and any other as its indices and `per_sample_weights`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        padding_idx: int | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        check_bag_mode(mode)
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse, **placement)
        self.mode = mode

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            padding_idx=self.padding_idx,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
