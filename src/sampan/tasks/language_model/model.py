"""A language model as its users meet it: a network with its vocabulary, in one file."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Self

from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile, repeatable
from sampan.core.tensor import Tensor
from sampan.data import Vocabulary, read_lines
from sampan.data.files import Files
from sampan.ir.dtypes import float32, int64
from sampan.tasks.example import Example, WithForward
from sampan.tasks.language_model import scoring
from sampan.tasks.language_model.sampling import Sampler
from sampan.tasks.language_model.settings import Settings
from sampan.tasks.language_model.units import LINE_END, UNITS, read_tokens
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.predictions import Predictions
from sampan.training import Trainer
from sampan.zoo.recurrent import RecurrentLanguageModel


class LanguageModel(TaskModel[Settings]):
    """Scores and continues text.

    An example is a line, which is read by itself and with its end. Its answer has the scores of
    `evaluate`, and the line's "log_probability".
    """

    task = "language-model"
    _settings_type = Settings

    def __init__(self, settings: Settings, vocabulary: Vocabulary, left_out: int = 0) -> None:
        if type(left_out) is not int or left_out < 0:
            raise ValueError(f"its vocabulary cannot have left out {left_out!r:.20} tokens")
        self.settings = settings
        self.vocabulary = vocabulary
        self._left_out = left_out  # distinct tokens of the training text that <unk> stood for
        self.network = RecurrentLanguageModel(**_architecture(settings, vocabulary)).eval()
        self._scorer = Trainer(self.network, loss=scoring.TokenLoss(), stateful=True, batch_dim=1)
        self._line_scorer = scoring.LineScorer(self.network)
        self._step = compile(self.network.forward, static=True)

    def _predict(self, examples: Iterable[str], settings: Settings) -> list[Answer]:
        split = UNITS[self.settings.unit].split
        texts = [split(line.removesuffix(LINE_END) + LINE_END) for line in examples]
        totals = self._line_scorer([self.vocabulary.encode([LINE_END, *text]) for text in texts])
        each = [self._report(-x / len(text), text) for x, text in zip(totals, texts, strict=True)]
        return [{"log_probability": -x["loss"] * x["tokens"], **x} for x in each]

    @no_grad()
    @repeatable()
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
        if not 0 <= length <= sys.maxsize:
            bound = "at least 0" if length < 0 else f"at most {sys.maxsize}"
            raise ValueError(f"the length must be {bound}, not {length}")
        sampler = Sampler(temperature, top_k, seed)
        unit = UNITS[self.settings.unit]
        tokens = unit.split(prompt)
        for token in tokens:
            if token not in self.vocabulary:
                raise ValueError(
                    f"the prompt's {self.settings.unit} {token!r} is not in the model's vocabulary"
                )
        context = self.vocabulary.encode([LINE_END, *tokens]).tolist()
        drawn = islice(sampler.continuation(self._step, context), length)
        return unit.join([*tokens, *self.vocabulary.decode(drawn)])

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        return self._score(read_tokens(files, settings.unit, settings.encoding))

    def _score(self, tokens: Sequence[str]) -> Scores:
        loss = self._scorer.evaluate(scoring.evaluation_windows(tokens, self.vocabulary))["loss"]
        return self._report(loss, tokens)

    def _report(self, loss: float, tokens: Sequence[str]) -> Scores:
        return scoring.scores(loss, tokens, self.vocabulary, self._left_out)

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        inputs = read_lines(files, encoding=settings.encoding)
        outputs = self._predict(inputs["text"], settings)
        if count := sum(bool(x["unknown"]) for x in outputs):
            note = f"{count:,} of {len(outputs):,} lines have tokens that the model does not know"
            print(f"{note}; --json counts them", file=sys.stderr)
        return Predictions(inputs, outputs, [f"{x['perplexity']:.4f}" for x in outputs])

    def _example(self) -> Example:
        states = ["h", "c"] if self.settings.model == "lstm" else ["h"]
        state = float32, (self.settings.layers, "batch", self.settings.hidden)

        def step(tokens: Tensor, *state: Tensor) -> Any:
            return self.network(tokens, state if len(state) > 1 else state[0])

        inputs = {"tokens": (int64, ("time", "batch")), **dict.fromkeys(states, state)}
        outputs = ["logits", *(f"next_{name}" for name in states)]
        return Example.of(WithForward(self.network, step), inputs, outputs)

    def _describe(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary.tokens, "left_out": self._left_out}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        tokens = metadata["vocabulary"]
        if not (isinstance(tokens, list) and LINE_END in tokens[1:]):
            raise ValueError("its vocabulary is not a list with a line end in it")
        return cls(settings, Vocabulary(tokens), metadata.get("left_out", 0))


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
