"""What the server needs to know of a task: its JSON, its form, and how to answer a batch."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, create_model, model_validator

from sampan.core.jit.compile import repeatable
from sampan.ir.node import batch_invariant
from sampan.serving import limits
from sampan.tasks import TaskModel

M = TypeVar("M", bound=TaskModel[Any])

LARGEST_NUMBER = float(np.finfo(np.float32).max)
_MOST_UNKNOWN_FIELDS = 100

Text = Annotated[str, Field(max_length=limits.MAX_TEXT_LENGTH)]
Number = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]
TopK = Annotated[int, Field(ge=1, le=limits.MAX_TOP_K, description="How many of the best to give")]
Figure = float | None  # in an answer, where a number that is not finite is null

# (inputs, the length of each). The first two make both axes symbolic, and a size of one may need a
# program of its own. The last is longer than a language model's window.
_REHEARSALS = ((1, 5), (3, 7), (1, 11), (2, 13), (1, 1), (2, 1), (1, 70), (4, 75))


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _require_few_fields(cls, given: Any) -> Any:
        """Reporting each of a million unknown fields would take many seconds."""
        if isinstance(given, dict) and len(given) > len(cls.model_fields) + _MOST_UNKNOWN_FIELDS:
            raise ValueError(f"there are {len(given):,} fields, and most are unknown")
        return given


class Labelled(BaseModel):
    label: str
    probabilities: dict[str, Figure]


class Control(NamedTuple):
    """One field of the page's form."""

    name: str
    kind: Literal["text", "word", "numbers", "json", "image"]
    example: Any = None


class Interface(ABC, Generic[M]):
    max_bytes: ClassVar[int] = limits.MAX_BODY_BYTES

    input_type: Any  # these two are types that pydantic takes
    output_type: Any
    options: Mapping[str, tuple[Any, Any]] = {}  # the request's other fields: (type, default)
    form: Sequence[Control]
    packing: Literal["value", "list", "object"] = "value"  # how the form's values make an input

    generate: Callable[..., str] | None = None
    labels_images = False
    shares_batches = True  # among requests

    def __init__(self, model: M) -> None:
        self.model = model

    @abstractmethod
    def sample(self, length: int) -> Any:
        """An input as a client would send it, about this long if inputs have a length."""

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        """What `answer` takes. It refuses what it cheaply can, since a failure reruns a batch."""
        return inputs

    def answer(self, inputs: list[Any], **options: Any) -> Sequence[Mapping[str, Any]]:
        return self.model.predict(inputs, **options)

    @repeatable()
    def run(self, inputs: list[Any], **options: Any) -> Sequence[Mapping[str, Any]]:
        with batch_invariant(), np.errstate(all="ignore"):
            return self.answer(inputs, **options) if inputs else []

    def warm_up(self) -> None:
        """Compile now what the first requests would wait for."""
        for count, length in _REHEARSALS:
            self.rehearse({"inputs": [self.sample(length)] * count})

    def rehearse(self, body: dict[str, Any]) -> None:
        options = dict(self.request.model_validate(body))
        self.run(self.check(options.pop("inputs"), **options), **options)

    @property
    def example(self) -> Any:
        return self.sample(6)

    @functools.cached_property
    def request(self) -> type[BaseModel]:
        fields: dict[str, Any] = {"inputs": (list_of(self.input_type, limits.MAX_INPUTS), ...)}
        fields.update(self.options)
        return create_model("Question", __base__=Strict, **fields)

    def describe(self) -> dict[str, Any]:
        return {
            "task": self.model.task,
            "form": [control._asdict() for control in self.form],
            "packing": self.packing,
            "options": {name: default for name, (_, default) in self.options.items()},
            "generates": self.generate is not None,
        }


def list_of(item: Any, most: int | None = None, least: int = 0) -> Any:
    """It stops at its first bad item, where it could otherwise report a million."""
    return Annotated[list[item], Field(min_length=least or None, max_length=most, fail_fast=True)]


def list_or(other: Any, listed: Any) -> Any:
    """Chosen by what the value is, so that an error speaks only of the form that was meant."""
    is_list = Discriminator(lambda value: " " if isinstance(value, list) else "")
    return Annotated[Annotated[other, Tag("")] | Annotated[listed, Tag(" ")], is_list]


def record(name: str, fields: Mapping[str, Any], base: type[BaseModel] = Strict) -> type[BaseModel]:
    """An object with these required fields, whose names may be any text."""
    aliased: dict[str, Any] = {
        f"field_{number}": (kind, Field(alias=key, title=key))
        for number, (key, kind) in enumerate(fields.items())
    }
    return create_model(name, __base__=base, **aliased)


def values_of(value: BaseModel) -> list[Any]:
    """Of a `record`, in the order of its fields."""
    return [x for _, x in value]
