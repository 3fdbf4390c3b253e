"""Networks that classify texts, from a linear one to recurrent ones."""

from __future__ import annotations

from itertools import combinations

from sampan import nn
from sampan.core.functions import cat, where
from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange, zeros
from sampan.ir.dtypes import int32
from sampan.nn import functional as F

SUMMARIES = ("average", "cnn", "lstm", "gru")

_FILTER_WIDTHS = (2, 3, 4)


class BagClassifier(nn.Module):
    """Logistic regression on sets of features, each scaled, as vectors of unit length.

    `keys` say what each row stands for, and `scales` how much it counts. Row 0 is padding, and
    keeps its scale of zero.
    """

    keys: Tensor
    scales: Tensor

    def __init__(self, features: int, classes: int, dropout: float = 0.0) -> None:
        self.register_buffer("keys", zeros(features, dtype=int32))
        self.register_buffer("scales", zeros(features))
        self.weight = nn.Parameter(zeros(features, classes))
        self.bias = nn.Parameter(zeros(classes))
        self.drop = nn.Dropout(dropout)

    def forward(self, features: Tensor) -> Tensor:
        """Logits (batch, classes) for row numbers (batch, most features)."""
        values = self.scales[features]
        values = self.drop(values / values.square().sum(1, keepdim=True).sqrt().clamp(min=1e-6))
        scores = F.embedding_bag(
            features, self.weight, mode="sum", sparse=True, per_sample_weights=values
        )
        return scores + self.bias


class EmbeddingClassifier(nn.Module):
    """Embeddings, a summary of each text (one of `SUMMARIES`), and a linear layer.

    Several `texts` share the embeddings and the summary. Their summaries, with the difference and
    product of each pair, pass through a hidden layer. In training, `word_dropout` turns tokens
    into token 0, which is how the network learns what to make of an unknown one.
    """

    def __init__(
        self,
        vocabulary_size: int,
        classes: int,
        summary: str = "cnn",
        embedding_size: int = 128,
        hidden_size: int = 128,
        *,
        texts: int = 1,
        dropout: float = 0.5,
        word_dropout: float = 0.1,
    ) -> None:
        if summary not in SUMMARIES:
            raise ValueError(f"the summary must be one of {', '.join(SUMMARIES)}, not {summary!r}")
        self.word_dropout = word_dropout
        self.embed = nn.Embedding(vocabulary_size, embedding_size, sparse=True)
        nn.init.normal_(self.embed.weight, std=0.1)  # so that rare words stay quiet
        self.drop = nn.Dropout(dropout)
        self.summary: nn.Module
        if summary == "average":
            self.summary, width = nn.SequencePool("mean", batch_first=True), embedding_size
        elif summary == "cnn":
            self.summary = _Convolutions(embedding_size, hidden_size)
            width = len(_FILTER_WIDTHS) * hidden_size
        else:
            self.summary = _Recurrence(summary, embedding_size, hidden_size)
            width = 2 * hidden_size
        self.compare = nn.Linear(texts**2 * width, width) if texts > 1 else None
        self.out = nn.Linear(width, classes)

    def forward(self, *tokens_and_lengths: Tensor) -> Tensor:
        """Logits (batch, classes), from tokens (batch, time) and lengths (batch,) for each text."""
        summaries = list(map(self._summarise, tokens_and_lengths[::2], tokens_and_lengths[1::2]))
        features = summaries[0]
        if self.compare is not None:
            contrasts = [x for u, v in combinations(summaries, 2) for x in ((u - v).abs(), u * v)]
            features = F.relu(self.compare(cat([*summaries, *contrasts], dim=1)))
        logits: Tensor = self.out(self.drop(features))
        return logits

    def _summarise(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        if self.training and self.word_dropout:
            tokens = where(rand(*tokens.shape, device=tokens.device) < self.word_dropout, 0, tokens)
        summary: Tensor = self.summary(self.drop(self.embed(tokens)), lengths)
        return summary


class _Convolutions(nn.Module):
    """Each filter's strongest response to any window that touches the text (Kim 2014)."""

    def __init__(self, input_size: int, filters: int) -> None:
        self.banks = nn.ModuleList(
            nn.Conv1d(input_size, filters, width, padding=width - 1) for width in _FILTER_WIDTHS
        )

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        is_real = arange(x.shape[1], device=x.device) < lengths[:, None]
        signal = where(is_real[:, :, None], x, 0).transpose(1, 2)  # (batch, features, time)
        peaks = [
            F.sequence_pool(bank(signal).transpose(1, 2), lengths + width - 1, batch_first=True)
            for bank, width in zip(self.banks, _FILTER_WIDTHS, strict=True)
        ]
        return F.relu(cat(peaks, dim=1))


class _Recurrence(nn.Module):
    """The maximum over time of a bidirectional layer's outputs."""

    def __init__(self, cell: str, input_size: int, hidden_size: int) -> None:
        kind = nn.LSTM if cell == "lstm" else nn.GRU
        self.rnn = kind(input_size, hidden_size, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return F.sequence_pool(self.rnn(x, lengths=lengths)[0], lengths, batch_first=True)
