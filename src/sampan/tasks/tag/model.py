"""A tagger as its users meet it: a network with its lexicon and its tags, in one file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Lengths, Loader
from sampan.data.files import Files
from sampan.ir.dtypes import int64
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.tasks.example import Example, Form, WithForward
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.predictions import Predictions
from sampan.tasks.settings import with_columns_of
from sampan.tasks.tag.lexicon import Columns, Lexicon
from sampan.tasks.tag.reading import (
    are_tables,
    columns_of,
    read_files,
    read_sentence_table,
    read_tagged,
)
from sampan.tasks.tag.recognising import input_format
from sampan.tasks.tag.scheme import Scheme, spans_of
from sampan.tasks.tag.scoring import score
from sampan.tasks.tag.settings import Settings
from sampan.training.trainer import StaticTrainer
from sampan.zoo.recurrent import Emissions, RecurrentTagger

T = TypeVar("T")

_MARGIN = 0.2  # the share at each end of a window that only gives its middle a context

# Plain text, or its tokens, or for each token a tuple of it and its features
Sentence: TypeAlias = str | Sequence[str] | Sequence[Sequence[str]]


class Tagger(TaskModel[Settings]):
    """Gives each token a tag.

    An example is a plain sentence, or a list of its tokens; for a model with features, each token
    is a tuple. Its answer has "tokens" and "tags", and the "spans" or "words" that those mark.
    """

    task = "tag"
    _settings_type = Settings
    network: RecurrentTagger

    def __init__(self, settings: Settings, lexicon: Lexicon, scheme: Scheme) -> None:
        self.settings = settings
        self._lexicon = lexicon
        self._scheme = scheme
        self.network = RecurrentTagger(
            len(lexicon.words),
            len(lexicon.characters),
            len(scheme.tags),
            [len(each) for each in lexicon.features],
            embedding_size=settings.embedding,
            filters=settings.filters,
            hidden_size=settings.hidden,
            num_layers=settings.layers,
            dropout=settings.dropout,
            word_dropout=settings.word_dropout,
        ).eval()
        self._allowed = np.array(scheme.allowed())
        self._runner = StaticTrainer(self.network, loss=self.network.loss)
        self._viterbi = compile(self.network.crf.decode, static=True)

    @property
    def tags(self) -> tuple[str, ...]:
        """In the order of the network's outputs."""
        return self._scheme.tags

    def _predict(self, examples: Iterable[Sentence], settings: Settings) -> list[Answer]:
        sentences = list(examples)
        columns = list(map(self._columns, sentences))
        return list(map(self._output, sentences, columns, self._tag(columns, settings)))

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        def recognise(text: str, name: str) -> str:
            found = input_format(text, name, self.tags, self._lexicon.unit)
            return "conll" if found == "text" and self._lexicon.num_columns > 1 else found

        sentences: Sequence[Sentence]
        if settings.format is None and are_tables(files):  # whose columns are not the model's
            inputs, sentences = read_sentence_table(files, settings)
        elif (inputs := read_files(files, settings, recognise)).names == ["text"]:
            sentences = inputs["text"]
        else:
            columns = columns_of(inputs, with_columns_of(self.settings, settings))
            sentences = [list(zip(*each, strict=True)) for each in columns]
        outputs = self._predict(sentences, settings)
        return Predictions(inputs, outputs, list(map(_line, outputs)))

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        return self._scores(read_tagged(files, with_columns_of(self.settings, settings)), settings)

    def _scores(self, sentences: Dataset, settings: Settings) -> Scores:
        columns = sentences["columns"]
        scores = score(sentences, self._tag(columns, settings), self._scheme.has_spans)
        loss = self._runner.evaluate(self._batches(columns, settings, sentences["tags"]))["loss"]
        tokens = [token for each, *_ in columns for token in each]
        return scores | {
            "loss": loss,
            "examples": len(sentences),
            "tokens": len(tokens),
            "unknown": sum(not self._lexicon.knows(token) for token in tokens),
            "truncated": count_cut(columns, settings),
        }

    def _batches(
        self,
        sentences: Sequence[Columns],
        settings: Settings,
        tags: Sequence[Sequence[str]] | None = None,
        shuffle: bool = False,
    ) -> Loader:
        """The network's inputs, and then any `tags`. A long sentence becomes several rows."""
        require_columns(sentences, self._lexicon)
        limit = settings.max_length
        pieces = [
            piece
            for sentence in sentences
            for piece in zip(*(_pieces(column, limit) for column in sentence), strict=True)
        ]
        fields = self._lexicon.encode(pieces)
        if tags is not None:
            numbers = {tag: number for number, tag in enumerate(self.tags)}
            rows = ([numbers.get(tag, IGNORE_INDEX) for tag in each] for each in tags)
            fields["tags"] = [piece for row in rows for piece in _pieces(row, limit)]
        return Loader(
            Dataset(fields),
            [Lengths("words"), *fields],
            settings.batch_size,
            shuffle=shuffle,
            seed=settings.seed,
            bucket_by="words",
            padding={"tags": IGNORE_INDEX} if tags is not None else None,
        )

    @no_grad()
    def _decode(self, emissions: Emissions) -> Tensor:
        paths: Tensor = self._viterbi(
            *emissions, tensor(self._allowed, device=emissions.scores.device)
        )
        return paths

    def _tag(self, sentences: Sequence[Columns], settings: Settings) -> list[list[str]]:
        limit = settings.max_length
        short = [n for n, (tokens, *_) in enumerate(sentences) if 0 < len(tokens) <= limit]
        paths: list[list[int]] = [[] for _ in sentences]
        if short:
            batches = self._batches([sentences[n] for n in short], settings)
            rows = [row for x in self._runner.predict(batches) for row in self._decode(x).tolist()]
            for place, row in zip(batches.order(), rows, strict=True):
                paths[short[place]] = row
        for number, sentence in enumerate(sentences):
            if len(sentence[0]) > limit:
                (paths[number],) = self._decode(self._in_windows(sentence, settings)).tolist()
        return [[self.tags[x] for x in path if x != IGNORE_INDEX] for path in paths]

    def _in_windows(self, sentence: Columns, settings: Settings) -> Emissions:
        """A long sentence's scores, from windows that overlap, so that no span is cut in two."""
        length, limit = len(sentence[0]), settings.max_length
        margin = int(_MARGIN * limit)
        starts = [*range(0, length - limit, limit - 2 * margin), length - limit]
        windows = [[column[start : start + limit] for column in sentence] for start in starts]
        outputs = self._runner.predict(self._batches(windows, settings))  # equally long: in order
        scores = np.empty((1, length, len(self.tags)), np.float32)
        for start, window in zip(
            starts, (y for x in outputs for y in x.scores.numpy()), strict=True
        ):
            skipped = margin if start else 0
            scores[0, start + skipped : start + limit] = window[skipped:]
        device, is_real = outputs[0].scores.device, np.ones((1, length), bool)
        return Emissions(tensor(scores, device=device), tensor(is_real, device=device))

    def _columns(self, sentence: Sentence) -> Columns:
        if isinstance(sentence, str):
            sentence = self._lexicon.split(sentence)
        rows = [[token] if isinstance(token, str) else token for token in sentence]
        if len(set(map(len, rows))) > 1 or not all(isinstance(x, str) for row in rows for x in row):
            raise ValueError(f"each token needs equally many strings, unlike in {sentence!r}")
        return list(zip(*rows, strict=True)) or [()] * self._lexicon.num_columns

    def _output(self, sentence: Sentence, columns: Columns, tags: list[str]) -> dict[str, Any]:
        tokens = list(columns[0])
        output: dict[str, Any] = {"tokens": tokens, "tags": tags}
        glue = "" if self._lexicon.unit == "character" else " "
        if self._scheme.is_segmentation and not glue:
            spaces = accumulate(map(len, sentence.split())) if isinstance(sentence, str) else ()
            edges = sorted({*(first for first, _, _ in spans_of(tags)), *spaces, len(tags)})
            output["words"] = ["".join(tokens[start:stop]) for start, stop in pairwise(edges)]
        elif self._scheme.has_spans:
            output["spans"] = [
                {"text": glue.join(tokens[a : b + 1]), "type": kind, "start": a, "end": b + 1}
                for a, b, kind in spans_of(tags)
            ]
        return output

    def _example(self) -> Example:
        def tagged(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            emissions = self.network(*inputs)
            return self._decode(emissions), emissions.scores

        features = [f"feature_{n}" for n, _ in enumerate(self._lexicon.features, 1)]
        inputs: dict[str, Form] = {
            "lengths": (int64, ("batch",)),
            "spellings": (int64, ("batch", "time", len(self._lexicon.spelling("")))),
            **dict.fromkeys(["words", *features], (int64, ("batch", "time"))),
        }
        return Example.of(WithForward(self.network, tagged), inputs, ["tags", "scores"])

    def _describe(self) -> dict[str, Any]:
        return {**self._lexicon.to_json(), "tags": self.tags, "rules": self._scheme.rules}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        scheme = Scheme(tuple(metadata["tags"]), tuple(metadata["rules"]))
        return cls(settings, Lexicon.from_json(metadata), scheme)


def count_cut(sentences: Sequence[Columns], settings: Settings) -> int:
    return sum(len(tokens) > settings.max_length for tokens, *_ in sentences)


def require_columns(sentences: Sequence[Columns], lexicon: Lexicon) -> None:
    for count in set(map(len, sentences)) - {lexicon.num_columns}:
        raise ValueError(
            f"the model reads {lexicon.num_columns} columns for each token, but was given {count}; "
            "name the words and then each feature with --text"
        )


def _pieces(items: Sequence[T], limit: int) -> Iterator[Sequence[T]]:
    return (items[start : start + limit] for start in range(0, len(items), limit))


def _line(output: Mapping[str, Any]) -> str:
    tagged = map("/".join, zip(output["tokens"], output["tags"], strict=True))
    return " ".join(output.get("words", tagged))
