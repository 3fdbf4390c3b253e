"""`Tagger`: how it is trained, scored, used and stored."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Annotated, Any, Self, TypeAlias, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Lengths, Loader, read_vectors
from sampan.data.files import Files
from sampan.ir.dtypes import int64
from sampan.metrics import Accuracy
from sampan.metrics.classification import f1_scores
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.optim import AdamW
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks.classes import score_counts
from sampan.tasks.interface import (
    MAX_TEXT_LENGTH,
    Control,
    Interface,
    Text,
    list_of,
    list_or,
    sample_text,
    text_interface,
)
from sampan.tasks.predict import Predictions, Predictor
from sampan.tasks.registry import register
from sampan.tasks.run import train_function
from sampan.tasks.settings import with_columns_of
from sampan.tasks.tag.lexicon import Columns, Lexicon
from sampan.tasks.tag.reading import (
    are_tables,
    columns_of,
    input_format,
    read_files,
    read_sentence_table,
    read_tagged,
)
from sampan.tasks.tag.scheme import Scheme, Span, spans_of
from sampan.tasks.tag.settings import Settings
from sampan.tasks.task import (
    Answer,
    Data,
    Example,
    Form,
    Objective,
    Plan,
    Purpose,
    Scores,
    Setup,
    TaskModel,
    WithForward,
    carry_over,
    count_steps,
    count_weights,
)
from sampan.training.trainer import StaticTrainer
from sampan.zoo.recurrent import Emissions, RecurrentTagger

T = TypeVar("T")

# Unless told how long to train: these epochs, or for a small file more, to make up these steps
_EPOCHS, _MOST_EPOCHS = 15, 100
_FEWEST_STEPS = 1500

_WARM_UP_SHARE = 0.1
_MARGIN = 0.2  # the share at each end of a window that only gives its middle a context

# Plain text, or its tokens, or for each token a tuple of it and its features
Sentence: TypeAlias = str | Sequence[str] | Sequence[Sequence[str]]


class TaggedSpan(BaseModel):
    text: str
    type: str
    start: int
    end: int


class Tagged(BaseModel):
    tokens: list[str]
    tags: list[str]
    spans: list[TaggedSpan] = Field([], description="If the tags mark spans")
    words: list[str] = Field([], description="If the tags divide characters into words")


@register
class Tagger(TaskModel[Settings, Dataset]):
    """Gives each token a tag.

    An example is a plain sentence, or a list of its tokens; for a model with features, each token
    is a tuple. Its answer has "tokens" and "tags", and the "spans" or "words" that those mark.
    """

    task = "tag"
    settings_type = Settings
    network: RecurrentTagger
    _with_vectors: int | None = None  # how many words began with a given vector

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
        self._scorer = StaticTrainer(self.network, loss=self.network.loss)
        self._emissions = Predictor(self.network, lambda *x: self.network(*x).scores, static=True)
        self._paths = Predictor(
            self.network, lambda *x: self._decode(self.network(*x)), static=True
        )
        self._viterbi = compile(self.network.crf.decode, static=True)

    @property
    def tags(self) -> tuple[str, ...]:
        """In the order of the network's outputs."""
        return self._scheme.tags

    @classmethod
    def read(
        cls, files: Files, settings: Settings, model: Self | None, purpose: Purpose
    ) -> Data[Dataset]:
        settings = with_columns_of(model.settings, settings) if model else settings
        return Data(read_tagged(files, settings))

    @classmethod
    def pairs(cls, examples: Dataset, settings: Settings) -> Iterable[tuple[Any, Any]]:
        return zip(examples["columns"], examples["tags"], strict=True)

    @classmethod
    @no_grad()
    def build(cls, setup: Setup[Settings, Dataset]) -> Self:
        """It starts from an earlier model, from word vectors or afresh."""
        settings, earlier, columns = setup.settings, setup.earlier, setup.training["columns"]
        settings = with_columns_of(earlier.settings, settings) if earlier else settings
        lexicon = earlier._lexicon if earlier else Lexicon.empty(columns)
        _require_columns(columns, lexicon)
        lexicon = lexicon.extended(columns, settings.max_vocabulary)
        scheme = Scheme.learn(setup.training["tags"], earlier.tags if earlier else ())
        table, found = None, None
        if settings.vectors:
            vectors = read_vectors(settings.vectors, keep=lexicon.words)
            table, found = vectors.table_for(lexicon.words, settings.seed)
            if table.shape[1] != settings.embedding and (earlier or "embedding" in setup.given):
                raise ValueError(
                    f"{settings.vectors} has vectors of {table.shape[1]} numbers, "
                    f"but embedding is {settings.embedding}"
                )
            settings = dataclasses.replace(settings, embedding=table.shape[1])
        model = cls(settings, lexicon, scheme)
        model._with_vectors = found
        if table is not None:
            model.network.words.weight.copy_(tensor(table))
        if earlier:
            carry_over(earlier.network, model.network)
        counts = model.network.word_counts
        counts.copy_(counts.maximum(tensor(lexicon.count_words(columns), dtype=counts.dtype)))
        return model

    def batches(self, examples: Dataset, is_training: bool) -> Loader:
        if self._scheme.has_spans and not is_training:
            examples.map(spans_of, "tags")  # refuse now, not after training, what cannot be scored
        return self._batches(examples["columns"], self.settings, examples["tags"], is_training)

    def steps(self, batches: Loader) -> int:
        at_least = min(_FEWEST_STEPS, _MOST_EPOCHS * len(batches))
        return count_steps(self.settings, len(batches), _EPOCHS, at_least)

    def objective(self, plan: Plan[Dataset]) -> Objective:
        settings, weights = self.settings, self.network.parameters()
        optimizer = AdamW(weights, betas=(0.9, 0.98), weight_decay=settings.weight_decay)
        scheduler = OneCycleLR(
            optimizer, settings.lr, plan.steps, pct_start=_WARM_UP_SHARE, anneal_strategy="linear"
        )
        return Objective(
            self.network.loss,
            optimizer,
            scheduler,
            metrics=[_PathAccuracy(self._decode)],
            max_grad_norm=settings.max_grad_norm,
            best_by="accuracy",  # the loss starts to rise long before the tags stop improving
            static=True,
        )

    def summary(self, plan: Plan[Dataset]) -> str:
        lexicon, found = self._lexicon, self._with_vectors
        cut = _count_cut(plan.training["columns"], self.settings)
        vectors = "" if found is None else f", {found:,} of them with vectors"
        return (
            f"{len(plan.training):,} sentences to learn from, {cut:,} of them cut into parts of "
            f"{self.settings.max_length} tokens; {len(plan.validation or ()):,} held out; "
            f"{len(self.tags):,} tags; a vocabulary of {len(lexicon.words):,} {lexicon.unit}s"
            f"{vectors}; {count_weights(self.network):,} weights"
        )

    def score(self, examples: Dataset, settings: Settings) -> Scores:
        columns = examples["columns"]
        scores = _score_tags(examples, self._tag(columns, settings), self._scheme.has_spans)
        loss = self._scorer.evaluate(self._batches(columns, settings, examples["tags"]))["loss"]
        tokens = [token for each, *_ in columns for token in each]
        return scores | {
            "loss": loss,
            "examples": len(examples),
            "tokens": len(tokens),
            "unknown": sum(not self._lexicon.knows(token) for token in tokens),
            "truncated": _count_cut(columns, settings),
        }

    def answer(self, inputs: Iterable[Sentence], settings: Settings) -> list[Answer]:
        sentences = list(inputs)
        columns = list(map(self._columns, sentences))
        return list(map(self._output, sentences, columns, self._tag(columns, settings)))

    def answer_files(self, files: Files, settings: Settings) -> Predictions:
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
        outputs = self.answer(sentences, settings)
        return Predictions(inputs, outputs, list(map(_line, outputs)))

    def interface(self) -> Interface:
        if (columns := self._lexicon.num_columns) == 1:
            tokens = list_of(Annotated[Text, Field(min_length=1)], MAX_TEXT_LENGTH)
            return text_interface(Tagged, input=list_or(Text, tokens))

        def sample(length: int) -> list[list[str]]:
            return [[token] * columns for token in sample_text(length).split()]

        def check(inputs: list[Any]) -> list[Any]:
            for number, tokens in enumerate(inputs):
                if any(len(row) != columns for row in tokens):
                    raise ValueError(f"inputs[{number}]: each token must be {columns} strings")
            return inputs

        about = Field(description="A token, and then each of its features")
        rows = list_of(Annotated[list_of(Text, least=columns), about], MAX_TEXT_LENGTH)
        form = [Control("tokens, each with its features", "json", sample(6))]
        return text_interface(Tagged, input=rows, sample=sample, check=check, form=form)

    def _batches(
        self,
        sentences: Sequence[Columns],
        settings: Settings,
        tags: Sequence[Sequence[str]] | None = None,
        shuffle: bool = False,
    ) -> Loader:
        """The network's inputs, and then any `tags`. A long sentence becomes several rows."""
        _require_columns(sentences, self._lexicon)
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
            for number, row in zip(short, self._paths.rows(batches), strict=True):
                paths[number] = row.tolist()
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
        emissions = self._emissions(self._batches(windows, settings))
        scores = np.empty((1, length, len(self.tags)), np.float32)
        for start, window in zip(starts, emissions, strict=True):
            skipped = margin if start else 0
            scores[0, start + skipped : start + limit] = window[skipped:]
        device, is_real = self.network.words.weight.device, np.ones((1, length), bool)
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

    def example(self) -> Example:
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

    def describe(self) -> dict[str, Any]:
        return {**self._lexicon.to_json(), "tags": self.tags, "rules": self._scheme.rules}

    @classmethod
    def rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        scheme = Scheme(tuple(metadata["tags"]), tuple(metadata["rules"]))
        return cls(settings, Lexicon.from_json(metadata), scheme)


train = train_function(Tagger)


class _PathAccuracy(Accuracy):
    _follows_loss = False  # the tags mark what is ignored, and a CRF's gradient is slow to ask

    def __init__(self, decode: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self._decode = decode

    def update(self, output: Tensor, target: Tensor) -> None:
        super().update(self._decode(output), target)


def _score_tags(sentences: Dataset, predicted: Sequence[Sequence[str]], has_spans: bool) -> Scores:
    """Accuracy over tokens, and F1 for each class: a type of span, or without spans a tag.

    Both sides are text, so a tag that the model lacks is an error.
    """
    items: Callable[[Sequence[str]], list[Span]] = spans_of if has_spans else _single_tokens
    counts: tuple[Counter[str], ...] = Counter(), Counter(), Counter()  # correct, predicted, true
    for tags, true in zip(predicted, sentences.map(items, "tags")["tags"], strict=True):
        found = items(tags)
        for counter, spans in zip(counts, ({*found} & {*true}, found, true), strict=True):
            counter.update(kind or "span" for _, _, kind in spans)
    pairs = zip(predicted, sentences["tags"], strict=True)
    scores: Scores = {"accuracy": fmean(a == b for x in pairs for a, b in zip(*x, strict=True))}
    if has_spans:
        pooled = f1_scores(*(counter.total() for counter in counts))
        scores |= {f"span_{name}": value for name, value in pooled.items()}
    return scores | score_counts(*counts)


def _single_tokens(tags: Sequence[str]) -> list[Span]:
    return [(position, position, tag) for position, tag in enumerate(tags)]


def _count_cut(sentences: Sequence[Columns], settings: Settings) -> int:
    return sum(len(tokens) > settings.max_length for tokens, *_ in sentences)


def _require_columns(sentences: Sequence[Columns], lexicon: Lexicon) -> None:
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
