"""A BiLSTM-CRF that reads words, their spelling and any other features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sampan import nn
from sampan.core.creation import arange, ones, rand
from sampan.core.functions import cat, where
from sampan.core.tensor import Tensor
from sampan.nn.functional.losses import IGNORE_INDEX

_CHARACTER_WIDTH = 32
_FEATURE_WIDTH = 32
_WORD_DEVIATION = 0.1  # small, so that a rare word's row stays near that of an unknown one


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
