"""A pretrained BERT encoder, with its own tokenizer, under a new linear layer."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from sampan.data import Dataset, Lengths
from sampan.extras import install_advice, require
from sampan.formats.pretrained import Pretrained
from sampan.ir.dtypes import int64
from sampan.optim import AdamW, Optimizer
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.method import Encoded, Method, Texts
from sampan.tasks.classify_text.settings import NETWORKS, Settings
from sampan.tasks.example import Form
from sampan.zoo.bert import Bert, BertClassifier


class FineTuned(Method):
    epochs = 2
    step_limits = (100, 10_000)
    max_grad_norm = 1.0

    network: BertClassifier

    def __init__(
        self, settings: Settings, classes: int, config: dict[str, Any], tokenizer: dict[str, Any]
    ) -> None:
        self._published = {"config": config, "tokenizer": tokenizer}
        self._library = require("tokenizers", "hub", "a pretrained encoder")
        if not hasattr(self._library, "Truncation"):
            raise ImportError(f"tokenizers is too old; {install_advice('hub')}")
        encoder = Bert.from_config(config, dropout=settings.dropout, sparse=True)
        self._tokenizer = self._library.Tokenizer.from_str(json.dumps(tokenizer)).compile()
        if (size := self._tokenizer.get_vocab_size()) > encoder.words.num_embeddings:
            raise ValueError(
                f"its tokenizer has {size:,} tokens, which is more than its vocab_size"
            )
        self.network = BertClassifier(encoder, classes, settings.dropout)
        self.summary = f"the encoder {settings.model}"

    @classmethod
    def start(
        cls, settings: Settings, examples: Dataset, labels: Labels, earlier: Self | None
    ) -> Self:
        if earlier:
            return cls.rebuild(settings, len(labels.classes), earlier.describe())
        if not Pretrained.could_be(settings.model):
            raise ValueError(
                f"model must be one of {', '.join(NETWORKS)}, an earlier run, or the folder or "
                f"hub id (owner/name) of a BERT encoder, not {settings.model!r}"
            )
        source = Pretrained(settings.model)
        try:
            config, tokenizer = source.json("config.json"), source.json("tokenizer.json")
            method = cls(settings, len(labels.classes), config, tokenizer)
            method.network.encoder.load_published(source.weights())
        except ValueError as error:
            raise ValueError(f"cannot fine-tune {settings.model}: {error}") from None
        return method

    @classmethod
    def rebuild(cls, settings: Settings, classes: int, metadata: Mapping[str, Any]) -> Self:
        return cls(settings, classes, metadata["config"], metadata["tokenizer"])

    def describe(self) -> dict[str, Any]:
        return self._published

    def encode(self, examples: Sequence[Texts], max_length: int) -> Encoded:
        """BERT reads one text or a pair, so any further ones are joined to the second."""
        encoder = self.network.encoder
        limit = min(max_length, encoder.positions.num_embeddings)
        cut = self._library.Truncation(limit)
        tokens, segments, truncated = [], [], 0
        for first, *others in examples:
            text = (first, " ".join(others)) if others else first
            pieces = self._tokenizer.encode(text, padding=None, truncation=None)
            if len(pieces) > limit:
                pieces = self._tokenizer.encode(text, padding=None, truncation=cut)
                truncated += 1
            tokens.append(np.array(pieces.ids, np.int32))
            segments.append(np.array(pieces.type_ids, np.int32))
        arrays = Dataset({"tokens": tokens, "segments": segments})
        return Encoded(arrays, ["tokens", "segments", Lengths("tokens")], truncated)

    def input_forms(self, texts: int) -> dict[str, Form]:
        ids = int64, ("batch", "time")
        return {"tokens": ids, "segments": ids, "lengths": (int64, ("batch",))}

    def optimizer(self, settings: Settings) -> Optimizer:
        """Biases and norms do not decay, as in BERT's own training."""
        weights = list(self.network.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [x for x in weights if x.ndim > 1]},
            {"params": [x for x in weights if x.ndim == 1], "weight_decay": 0.0},
        ]
        return AdamW(groups, settings.lr)
