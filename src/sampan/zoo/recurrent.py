"""Recurrent networks: a language model, a forecaster, a tagger and a translator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from sampan import nn
from sampan.core.functions import cat, where
from sampan.core.random import rand
from sampan.core.scan import scan
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange, ones, zeros
from sampan.nn.cells import gate_count
from sampan.nn.functional.losses import IGNORE_INDEX

CELLS: dict[str, type[nn.LSTM | nn.GRU | nn.RNN]] = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}

_CHARACTER_WIDTH = 32
_FEATURE_WIDTH = 32
_WORD_DEVIATION = 0.1  # small, so that a rare word's row stays near that of an unknown one

DecoderState: TypeAlias = list[tuple[Tensor, Tensor]]  # each layer's (h, c), both (batch, width)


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
        recurrent = (
            gate_count(CELLS[cell]) * hidden_size * (inputs + num_layers * (hidden_size + 2))
        )
        return recurrent + vocabulary_size * (hidden_size + 1 + (0 if tied else embedding_size))


class SeriesNetwork(nn.Module):
    """Recurrent layers over a window, and a linear layer on their last output."""

    def __init__(
        self,
        features: int,
        outputs: int,
        hidden_size: int,
        num_layers: int = 1,
        cell: str = "gru",
        dropout: float = 0.0,
    ) -> None:
        self.rnn = CELLS[cell](features, hidden_size, num_layers, batch_first=True, dropout=dropout)
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(hidden_size, outputs)

    def forward(self, windows: Tensor) -> Tensor:
        """(batch, outputs) for windows (batch, time, features)."""
        hidden, _ = self.rnn(windows)
        output: Tensor = self.out(self.drop(hidden[:, -1]))
        return output


class Forecaster(nn.Module):
    """A linear autoregression of each of the first `targets` features, and a learnt correction.

    The linear part follows a series beyond the range that it was trained on, which saturating
    cells cannot. Its weights are buffers, for least squares to fill, and `spread` is the size of
    its errors: the unit of the correction, which starts at zero.
    """

    weight: Tensor
    bias: Tensor
    spread: Tensor

    def __init__(self, correction: SeriesNetwork, window: int, horizon: int, targets: int) -> None:
        self.correction = correction
        for parameter in correction.out.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("weight", zeros(horizon, window, targets))
        self.register_buffer("bias", zeros(horizon, targets))
        self.register_buffer("spread", ones(horizon, targets))

    def forward(self, windows: Tensor) -> Tensor:
        """Forecasts (batch, horizon, targets) for windows (batch, window, features)."""
        horizon, targets = self.bias.shape
        linear = (windows[:, None, :, :targets] * self.weight).sum(2) + self.bias
        correction: Tensor = self.correction(windows)
        return linear + self.spread * correction.reshape(-1, horizon, targets)


class Emissions(NamedTuple):
    scores: Tensor  # (batch, time, tags)
    is_real: Tensor  # (batch, time); false for padding


class RecurrentTagger(nn.Module):
    """Embeddings and a convolution over each word's characters, a bidirectional LSTM, and a CRF.

    In training, a word is read as word 0, the unknown one, with the odds of `word_dropout` to its
    entry in `word_counts`. So the network learns what unknown words are like from the rare ones.
    """

    word_counts: Tensor

    def __init__(
        self,
        num_words: int,
        num_characters: int,
        num_tags: int,
        feature_sizes: Sequence[int] = (),
        *,
        embedding_size: int = 100,
        filters: int = 128,
        hidden_size: int = 128,
        num_layers: int = 2,
        dropout: float = 0.0,
        word_dropout: float = 0.0,
    ) -> None:
        self.word_dropout = word_dropout
        self.register_buffer("word_counts", ones(num_words))
        self.words = nn.Embedding(num_words, embedding_size)
        nn.init.normal_(self.words.weight, std=_WORD_DEVIATION)
        self.characters = nn.Embedding(num_characters, _CHARACTER_WIDTH)
        self.spelling = nn.Conv1d(_CHARACTER_WIDTH, filters, 3)
        self.features = nn.ModuleList([nn.Embedding(x, _FEATURE_WIDTH) for x in feature_sizes])
        width = embedding_size + filters + _FEATURE_WIDTH * len(feature_sizes)
        self.rnn = nn.LSTM(
            width, hidden_size, num_layers, batch_first=True, dropout=dropout, bidirectional=True
        )
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(2 * hidden_size, num_tags)
        self.crf = nn.CRF(num_tags, batch_first=True)

    def forward(
        self, lengths: Tensor, spellings: Tensor, words: Tensor, *features: Tensor
    ) -> Emissions:
        """`words` and each feature are (batch, time), and `spellings` (batch, time, 3 or more)."""
        if self.training and self.word_dropout:
            chances = self.word_dropout / (self.word_dropout + self.word_counts[words])
            words = where(rand(words.shape, device=words.device) < chances, 0, words)
        characters = self.characters(spellings.flatten(0, 1)).transpose(1, 2)
        spelt = self.spelling(characters).amax(2).reshape(*words.shape, -1)
        others = (embed(x) for embed, x in zip(self.features, features, strict=True))
        inputs = cat([self.words(words), spelt, *others], dim=2)
        hidden, _ = self.rnn(self.drop(inputs), lengths=lengths)
        return Emissions(self.out(self.drop(hidden)), arange(words.shape[1]) < lengths[:, None])

    def loss(self, emissions: Emissions, tags: Tensor) -> Tensor:
        """The negative log-likelihood for each token, leaving out those whose tag is -100."""
        counts = tags != IGNORE_INDEX
        likelihoods: Tensor = self.crf(emissions.scores, tags, counts)
        return -likelihoods.sum() / counts.sum().clamp(min=1)


class Memory(NamedTuple):
    """Encoded sentences, which the decoder attends to."""

    keys: Tensor  # (batch, source time, width)
    values: Tensor  # the same
    is_real: Tensor  # (batch, source time); false for padding


class AttentionTranslator(nn.Module):
    """A bidirectional encoder, and a decoder with Luong's attention and a tied output layer.

    What the decoder attends to is not fed back into its state, so in training only the recurrent
    product and the attention itself stay in the compiled loop.
    """

    def __init__(
        self,
        source_size: int,
        target_size: int,
        width: int,
        num_layers: int = 1,
        dropout: float = 0.0,
    ) -> None:
        if width % 2:
            raise ValueError(f"the width must be even, half for each direction, not {width}")
        self.width = width
        self.source_embed = nn.Embedding(source_size, width)
        self.encoder = nn.LSTM(
            width, width // 2, num_layers, batch_first=True, dropout=dropout, bidirectional=True
        )
        self.memory_norm = nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)
        self.bridge = nn.Linear(width, width)
        self.target_embed = nn.Embedding(target_size, width)
        self.decoder = nn.ModuleList([nn.LSTMCell(width, width) for _ in range(num_layers)])
        self.combine = nn.Linear(2 * width, width)
        self.out = nn.Linear(width, target_size)
        self.drop = nn.Dropout(dropout)
        for embed in (self.source_embed, self.target_embed):
            nn.init.normal_(embed.weight, std=1 / math.sqrt(width))
        self.out.weight = self.target_embed.weight

    def forward(self, source: Tensor, lengths: Tensor, previous: Tensor) -> Tensor:
        """Logits (batch, time, target vocabulary) for the tokens that follow `previous`.

        `source` and `previous` are (batch, time), each with a time of its own. No source is empty.
        """
        memory, state = self.encode(source, lengths)

        def cell(state: DecoderState, token: Tensor) -> tuple[DecoderState, Tensor]:
            state, features, _ = self.decode(memory, state, token)
            return state, features

        _, features = scan(cell, state, previous.transpose(0, 1))
        logits: Tensor = self.out(self.drop(features.transpose(0, 1)))
        return logits

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Memory, DecoderState]:
        """The memory of each sentence, and the decoder's first state."""
        embedded = self._embedded(self.source_embed, source)
        encoded, (last, _) = self.encoder(embedded, lengths=lengths)
        # With the embedding added, a word can be translated before the encoder has learnt anything.
        values = self.memory_norm(encoded + embedded)
        is_real = arange(source.shape[1]) < lengths[:, None]
        memory = Memory(self.key(values) / math.sqrt(self.width), values, is_real)
        hidden = self.bridge(cat([last[-2], last[-1]], dim=1)).tanh()
        return memory, [(hidden, zeros(hidden.shape)) for _ in self.decoder]

    def decode(
        self, memory: Memory, state: DecoderState, token: Tensor
    ) -> tuple[DecoderState, Tensor, Tensor]:
        """One step: the next state, the features for `out`, and the attention (batch, source)."""
        x = self._embedded(self.target_embed, token)
        advanced: DecoderState = []
        for layer, before in zip(self.decoder, state, strict=True):
            advanced.append(layer(self.drop(x) if advanced else x, before))
            x = advanced[-1][0]
        scores = (memory.keys * x[:, None]).sum(2)
        attention = where(memory.is_real, scores, -math.inf).softmax(1)
        context = (attention[:, :, None] * memory.values).sum(1)
        return advanced, self.combine(cat([x, context], dim=1)).tanh(), attention

    def _embedded(self, embed: nn.Embedding, tokens: Tensor) -> Tensor:
        """Rows are small enough to serve the output layer, so here they are scaled to unit size."""
        embedded: Tensor = self.drop(embed(tokens) * math.sqrt(self.width))
        return embedded
