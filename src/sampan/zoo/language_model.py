"""A recurrent network that predicts the next token."""

from __future__ import annotations

from typing import Any

from sampan import nn
from sampan.core.tensor import Tensor

CELLS: dict[str, type[nn.LSTM | nn.GRU | nn.RNN]] = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


class RecurrentLanguageModel(nn.Module):
    """An embedding, stacked recurrent layers and a linear output, with dropout between them.

    `cell` is "lstm", "gru" or "rnn". If `tied`, the embedding and the output share one matrix.
    """

    def __init__(
        self,
        vocabulary_size: int,
        embedding_size: int,
        hidden_size: int,
        num_layers: int = 1,
        cell: str = "lstm",
        dropout: float = 0.0,
        tied: bool = False,
    ) -> None:
        if cell not in CELLS:
            raise ValueError(f"there is no cell {cell!r}; the cells are: {', '.join(CELLS)}")
        if tied and embedding_size != hidden_size:
            raise ValueError(
                f"tied weights need equal embedding and hidden sizes, "
                f"not {embedding_size} and {hidden_size}"
            )
        self.embed = nn.Embedding(vocabulary_size, embedding_size)
        self.rnn = CELLS[cell](embedding_size, hidden_size, num_layers, dropout=dropout)
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(hidden_size, vocabulary_size)
        if tied:
            self.embed.weight = self.out.weight  # an embedding's unit variance would swamp logits

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Logits (time, batch, vocabulary) for tokens (time, batch), and the state after them."""
        hidden, state = self.rnn(self.drop(self.embed(tokens)), state)
        return self.out(self.drop(hidden)), state

    @staticmethod
    def count_weights(
        vocabulary_size: int,
        embedding_size: int,
        hidden_size: int,
        num_layers: int = 1,
        cell: str = "lstm",
        dropout: float = 0.0,
        tied: bool = False,
    ) -> int:
        """How many numbers such a network holds, without building it."""
        inputs = embedding_size + (num_layers - 1) * hidden_size  # of all layers together
        recurrent = CELLS[cell]._gates * hidden_size * (inputs + num_layers * (hidden_size + 2))
        return recurrent + vocabulary_size * (hidden_size + 1 + (0 if tied else embedding_size))
