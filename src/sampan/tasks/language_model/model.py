"""A language model as its users meet it: a network with its vocabulary, in one file."""

from __future__ import annotations

import dataclasses
from itertools import islice
from pathlib import Path
from typing import Any

from sampan.core.autograd import no_grad
from sampan.core.compile import compile
from sampan.core.device import Device
from sampan.data import Vocabulary
from sampan.formats import Snapshot
from sampan.tasks.language_model import scoring
from sampan.tasks.language_model.sampling import Sampler
from sampan.tasks.language_model.settings import Settings
from sampan.tasks.language_model.units import LINE_END, UNITS, Files, read_tokens
from sampan.tasks.run import model_file
from sampan.training import Trainer
from sampan.zoo import RecurrentLanguageModel

TASK = "language-model"


class LanguageModel:
    """Scores and continues text. Get one from `train` or `LanguageModel.load`."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        self.settings = settings
        self.vocabulary = vocabulary
        self.network = RecurrentLanguageModel(**_architecture(settings, vocabulary)).eval()
        self._scorer = Trainer(self.network, loss=scoring.TokenLoss(), stateful=True)
        self._predict = compile(self.network.forward)

    def evaluate(self, files: Files, encoding: str = "utf-8") -> dict[str, float]:
        """The "loss" and "perplexity" over all "tokens" of `files`, of which some are "unknown"."""
        tokens = read_tokens(files, self.settings.unit, encoding)
        loss = self._scorer.evaluate(scoring.evaluation_windows(tokens, self.vocabulary))["loss"]
        return scoring.scores(loss, tokens, self.vocabulary)

    @no_grad()
    def generate(
        self,
        prompt: str = "",
        length: int = 500,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> str:
        """`prompt` followed by `length` new tokens. A temperature of 0 takes the likeliest."""
        if length < 0:
            raise ValueError(f"the length must be at least 0, not {length}")
        sampler = Sampler(temperature, top_k, seed)
        unit = UNITS[self.settings.unit]
        tokens = unit.split(prompt)
        for token in tokens:
            if token not in self.vocabulary:
                raise ValueError(
                    f"the prompt's {self.settings.unit} {token!r} is not in the model's vocabulary"
                )
        context = self.vocabulary.encode([LINE_END, *tokens]).tolist()
        drawn = islice(sampler.continuation(self._predict, context), length)
        return unit.join([*tokens, *self.vocabulary.decode(drawn)])

    def save(self, path: str | Path) -> None:
        Snapshot(self.network.state_dict(), describe(self.settings, self.vocabulary)).save(path)

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> LanguageModel:
        """Read a model file, or the one in a run's directory."""
        path = model_file(path)
        snapshot = Snapshot.load(path)
        if snapshot.metadata.get("task") != TASK:
            raise ValueError(f"{path} is a snapshot, but not of a language model")
        try:
            model = cls(*_description(snapshot))
            model.network.load_state_dict(snapshot.tensors)
        except ValueError as error:
            raise ValueError(f"{path} is a damaged model: {error}") from None
        model.network.to(device)
        return model


def describe(settings: Settings, vocabulary: Vocabulary) -> dict[str, Any]:
    """The metadata that makes a snapshot of the weights a model file."""
    return {"task": TASK, "settings": dataclasses.asdict(settings), "vocabulary": vocabulary.tokens}


def count_weights(settings: Settings, vocabulary: Vocabulary) -> int:
    return RecurrentLanguageModel.count_weights(**_architecture(settings, vocabulary))


def _architecture(settings: Settings, vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "vocabulary_size": len(vocabulary),
        "embedding_size": settings.embedding,
        "hidden_size": settings.hidden,
        "num_layers": settings.layers,
        "cell": settings.model,
        "dropout": settings.dropout,
        "tied": settings.tied,
    }


def _description(snapshot: Snapshot) -> tuple[Settings, Vocabulary]:
    """What the metadata says, once it is known to describe no more than the file really holds."""
    values, tokens = snapshot.metadata.get("settings"), snapshot.metadata.get("vocabulary")
    if not (isinstance(values, dict) and isinstance(tokens, list) and LINE_END in tokens[1:]):
        raise ValueError("its settings or its vocabulary are missing")
    settings, vocabulary = Settings.parse(values), Vocabulary(tokens)

    tensors = set(snapshot.tensors.values())  # tied weights count once
    stored = sum(tensor.numel() for tensor in tensors)
    described = count_weights(settings, vocabulary)
    if described != stored:
        raise ValueError(f"its settings describe {described:,} weights, but it holds {stored:,}")
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ValueError("some of its weights are not finite")
    return settings, vocabulary
