"""The models "average", "cnn", "lstm" and "gru", which learn an embedding for each token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from sampan.core.autograd import no_grad
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Lengths, Vocabulary, read_vectors
from sampan.ir.dtypes import int64
from sampan.optim import Adam, Optimizer
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.method import Encoded, Method, Texts, tokenised
from sampan.tasks.classify_text.settings import Settings
from sampan.tasks.example import Form
from sampan.zoo.text_classifiers import EmbeddingClassifier


class Embedded(Method):
    epochs = 6
    step_limits = (300, 20_000)
    max_grad_norm = 5.0

    network: EmbeddingClassifier

    def __init__(self, settings: Settings, classes: int, vocabulary: Vocabulary, width: int):
        self.vocabulary = vocabulary
        self.summary = f"a vocabulary of {len(vocabulary):,}"
        self.network = EmbeddingClassifier(
            len(vocabulary),
            classes,
            settings.model,
            width,
            settings.hidden,
            texts=len(settings.text),
            dropout=settings.dropout,
        )

    @classmethod
    def start(
        cls, settings: Settings, examples: Dataset, labels: Labels, earlier: Self | None
    ) -> Self:
        corpus = (
            token.lower()
            for texts in examples["texts"]
            for tokens in tokenised(texts, settings.max_length)[0]
            for token in tokens
        )
        known = earlier.vocabulary if earlier else Vocabulary.build([])
        vocabulary = known.extended(corpus, settings.max_vocabulary)
        width = earlier.network.embed.embedding_dim if earlier else settings.embedding
        if not settings.vectors:
            return cls(settings, len(labels.classes), vocabulary, width)

        vectors = read_vectors(settings.vectors, keep=vocabulary)
        table, found = vectors.table_for(vocabulary, settings.seed)
        if earlier and table.shape[1] != width:
            raise ValueError(
                f"{settings.vectors} has vectors of {table.shape[1]} numbers, "
                f"but the earlier model's have {width}"
            )
        method = cls(settings, len(labels.classes), vocabulary, table.shape[1])
        method.summary += f", {found:,} with given vectors"
        with no_grad():
            method.network.embed.weight.copy_(tensor(table))
        return method

    @classmethod
    def rebuild(cls, settings: Settings, classes: int, metadata: Mapping[str, Any]) -> Self:
        return cls(settings, classes, Vocabulary(metadata["vocabulary"]), metadata["width"])

    def describe(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary.tokens, "width": self.network.embed.embedding_dim}

    def encode(self, examples: Sequence[Texts], max_length: int) -> Encoded:
        columns: dict[str, list[Any]] = {f"text {n + 1}": [] for n in range(len(examples[0]))}
        truncated = 0
        for texts in examples:
            tokens, is_cut = tokenised(texts, max_length)
            for column, each in zip(columns.values(), tokens, strict=True):
                column.append(self.vocabulary.encode(map(str.lower, each)))
            truncated += is_cut
        inputs: list[str | Lengths] = []
        for name in columns:
            inputs += [name, Lengths(name)]
        return Encoded(Dataset(columns), inputs, truncated)

    def input_forms(self, texts: int) -> dict[str, Form]:
        forms: dict[str, Form] = {}
        for suffix in ["", *(f"_{number}" for number in range(2, texts + 1))]:
            forms[f"tokens{suffix}"] = int64, ("batch", f"time{suffix}")
            forms[f"lengths{suffix}"] = int64, ("batch",)
        return forms

    def optimizer(self, settings: Settings) -> Optimizer:
        return Adam(self.network.parameters(), settings.lr)
