"""The tasks that read text."""

from __future__ import annotations

from itertools import cycle, islice
from typing import Annotated, Any

from pydantic import BaseModel, Field

from sampan.serving import limits
from sampan.serving.interfaces.base import (
    Control,
    Figure,
    Interface,
    Labelled,
    M,
    Strict,
    Text,
    TopK,
    list_of,
    list_or,
)
from sampan.tasks.classify_text import TextClassifier
from sampan.tasks.language_model import LanguageModel
from sampan.tasks.tag import Tagger
from sampan.tasks.translate import Translator
from sampan.tasks.translate.tokens import split

_WORDS = "The boat left Hong Kong today , and it was a good day 这 是 一 个 好 天".split()  # noqa: SIM905


class Generation(Strict):
    prompt: Text = ""
    length: int = Field(500, ge=0, json_schema_extra={"maximum": limits.MAX_GENERATED})
    temperature: float = Field(1.0, ge=0, description="Lower is safer; 0 takes the likeliest")
    top_k: TopK | None = None
    seed: int | None = Field(None, ge=0, description="Equal seeds give equal texts")


class LineScores(BaseModel):
    log_probability: Figure
    loss: Figure
    perplexity: Figure
    tokens: int
    unknown: int


class SeveralLabels(BaseModel):
    labels: list[str]
    probabilities: dict[str, Figure]


class Span(BaseModel):
    text: str
    type: str
    start: int
    end: int


class Tagged(BaseModel):
    tokens: list[str]
    tags: list[str]
    spans: list[Span] = Field([], description="If the tags mark spans")
    words: list[str] = Field([], description="If the tags divide characters into words")


class Translation(BaseModel):
    translation: str
    score: Figure


class _OfText(Interface[M]):
    max_bytes = limits.MAX_TEXT_BODY_BYTES
    input_type: Any = Text
    form: Any = (Control("text", "text"),)

    def sample(self, length: int) -> Any:
        return " ".join(islice(cycle(_WORDS), length)) if length > 1 else "a"


class Scoring(_OfText[LanguageModel]):
    output_type = LineScores

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self.generate = model.generate  # never batched, so it keeps the products for one row

    def warm_up(self) -> None:
        super().warm_up()
        window = [" ".join("a" * words) for words in (0, 64, 65)] + ["a" * 64]
        for count in (1, 2):  # a last window of one token needs programs of its own
            for text in window:
                self.rehearse({"inputs": [text] * count})
        self.model.generate(length=2)


class Classifying(_OfText[TextClassifier]):
    def __init__(self, model: TextClassifier) -> None:
        super().__init__(model)
        self._columns = columns = model.settings.text
        self.output_type = SeveralLabels if model._labels.several else Labelled
        if model._labels.several:
            threshold = Annotated[float, Field(ge=0, lt=1)]
            self.options = {"threshold": (threshold, model.settings.threshold)}
        if len(columns) > 1:
            about = Field(description=f"In this order: {', '.join(columns)}")
            self.input_type = Annotated[list_of(Text, least=len(columns)), about]
            self.form, self.packing = [Control(name, "text") for name in columns], "list"

    def sample(self, length: int) -> Any:
        one = super().sample
        texts = [one(length + n * (length - 1)) for n in range(len(self._columns))]
        return texts if len(texts) > 1 else texts[0]


class Tagging(_OfText[Tagger]):
    output_type = Tagged

    def __init__(self, model: Tagger) -> None:
        super().__init__(model)
        self._columns = model._lexicon.num_columns
        if self._columns == 1:
            token = Annotated[Text, Field(min_length=1)]
            self.input_type = list_or(Text, list_of(token, limits.MAX_TEXT_LENGTH))
        else:
            about = Field(description="A token, and then each of its features")
            row: Any = Annotated[list_of(Text, least=self._columns), about]
            self.input_type = list_of(row, limits.MAX_TEXT_LENGTH)
            self.form = [Control("tokens, each with its features", "json", self.example)]

    def sample(self, length: int) -> Any:
        text = super().sample(length)
        return text if self._columns == 1 else [[x] * self._columns for x in text.split()]

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        for number, tokens in enumerate(inputs if self._columns > 1 else ()):
            if any(len(row) != self._columns for row in tokens):
                raise ValueError(f"inputs[{number}]: each token must be {self._columns} strings")
        return inputs


class Translating(_OfText[Translator]):
    output_type = Translation

    def __init__(self, model: Translator) -> None:
        super().__init__(model)
        beam = Annotated[int, Field(ge=1, le=max(limits.MAX_BEAM, model.settings.beam))]
        self.options = {"beam": (beam, model.settings.beam)}

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        tokens = sum(len(split(text)) for text in inputs)
        limits.require_at_most(limits.MAX_TRANSLATED, tokens, "tokens to translate")
        return inputs
