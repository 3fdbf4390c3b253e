"""A task's inputs and answers as JSON, from which the server makes its routes and its page.

docs/limits.md lists the limits on one request.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, create_model, model_validator

MAX_BODY_BYTES = 20 << 20
MAX_TEXT_BODY_BYTES = 512 << 10  # for a model of text, which costs far more for each byte
MAX_VALUES = 1_000_000  # in a JSON body, and in the arrays that padding makes of it
MAX_TEXT_LENGTH = 20_000  # characters
MAX_SEQUENCE_LENGTH = 4096  # along an axis whose size the client chooses
MAX_AXES = 8
MAX_TOP_K = 1000

EXAMPLE_LENGTH = 6  # of the sample that the server shows
_LARGEST_NUMBER = float(np.finfo(np.float32).max)
_LARGEST_EXAMPLE = 1000  # numbers; the page leaves a larger one out
_MOST_UNKNOWN_FIELDS = 100
_WORDS = "The boat left Hong Kong today , and it was a good day 这 是 一 个 好 天".split()  # noqa: SIM905
# (inputs, the length of each). The first two make both axes symbolic, and a size of one may need a
# program of its own. The last is longer than a language model's window.
_WARM_UP_SIZES = ((1, 5), (3, 7), (1, 11), (2, 13), (1, 1), (2, 1), (1, 70), (4, 75))

Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
Number = Annotated[float, Field(ge=-_LARGEST_NUMBER, le=_LARGEST_NUMBER)]
TopK = Annotated[int, Field(ge=1, le=MAX_TOP_K, description="How many of the best to give")]
Figure = float | None  # in an answer, where a number that is not finite is null


class Control(NamedTuple):
    """One field of the page's form."""

    name: str
    kind: Literal["text", "word", "numbers", "json", "image"]
    example: Any = None


@dataclass(frozen=True)
class Interface:
    """The types, as pydantic takes them, of one `input` and of its `answer`.

    `sample(length)` makes up an input as a client would send it, about that long if inputs have a
    length. The server shows it as an example, and runs it to compile what requests will need.
    """

    input: Any
    answer: Any
    sample: Callable[[int], Any]

    # The request's other fields, which `predict` takes as keywords: (type, default)
    options: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    # Makes what `predict` takes. It refuses what it cheaply can, since a failure reruns a batch.
    check: Callable[..., list[Any]] | None = None
    predict: Callable[..., Sequence[Mapping[str, Any]]] | None = None  # if not the model's
    generate: Callable[..., str] | None = None
    labels_images: bool = False
    shares_batches: bool = True  # among requests
    max_bytes: int = MAX_BODY_BYTES

    form: Sequence[Control] = ()  # by default, a box for the input's JSON
    packing: Literal["value", "list", "object"] = "value"  # how the form's values make an input

    warm_up_sizes: Sequence[tuple[int, int]] = _WARM_UP_SIZES
    warm_up_requests: Sequence[Mapping[str, Any]] = ()  # beside those
    takes_any_sample: bool = True  # a foreign graph need not


class TooLargeError(Exception):
    """A request is past a limit."""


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


def require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"there are too many {what}: the limit is {limit:,}")


def text_interface(answer: Any, **fields: Any) -> Interface:
    """For a task whose input is a text, unless `fields` say otherwise."""
    usual: dict[str, Any] = {
        "input": Text,
        "sample": sample_text,
        "form": [Control("text", "text")],
    }
    return Interface(answer=answer, max_bytes=MAX_TEXT_BODY_BYTES, **(usual | fields))


def sample_text(length: int) -> str:
    return " ".join(islice(cycle(_WORDS), length)) if length > 1 else "a"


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


# Arrays of numbers as nested lists, which the networks that are the user's own take


class Checked(NamedTuple):
    value: Any  # as the model's `predict` takes it
    shapes: tuple[tuple[int, ...], ...]


def by_shape(
    predict: Callable[[list[Any]], Iterable[dict[str, Any]]], inputs: Sequence[Checked]
) -> list[dict[str, Any]]:
    """Only inputs of one shape share a batch, since nothing says that a network ignores padding."""
    groups = defaultdict(list)
    for position, each in enumerate(inputs):
        groups[each.shapes].append(position)
    outputs: dict[int, dict[str, Any]] = {}
    for positions in groups.values():
        outputs.update(zip(positions, predict([inputs[n].value for n in positions]), strict=True))
    return [outputs[position] for position in range(len(inputs))]


def padded_shape(value: Any) -> tuple[int, ...]:
    """The longest list at each depth. Anything but lists of float32's numbers is refused."""
    shape: list[int] = []
    level = [value]
    while any(type(x) is list for x in level):
        if len(shape) == MAX_AXES or not all(type(x) is list for x in level):
            raise ValueError(f"lists must be nested equally deep, and at most {MAX_AXES} deep")
        shape.append(max(map(len, level)))
        level = [item for items in level for item in items]
    for x in level:
        if type(x) not in (int, float, bool) or abs(x) > _LARGEST_NUMBER:
            raise ValueError(f"expected numbers that float32 can hold, not {x!r:.40}")
    return tuple(shape)


def require_sendable(numbers: int) -> None:
    if numbers > MAX_VALUES:
        raise ValueError(
            f"the model cannot be served: one input has {numbers:,} numbers, and a request may "
            f"hold {MAX_VALUES:,}"
        )


def require_short(lengths: Sequence[int]) -> None:
    require_at_most(MAX_SEQUENCE_LENGTH, max(lengths, default=0), "steps in a sequence")


def nested_schema(item: dict[str, Any], shape: Sequence[int | str | None] | None) -> dict[str, Any]:
    """The JSON schema of lists of this shape."""
    for size in reversed(shape or ()):
        bounds = {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
        item = {"type": "array", "items": item, **bounds}
    return {} if shape is None else item


def json_control(name: str, example: Any) -> Control:
    return Control(name, "json", example if np.size(example) <= _LARGEST_EXAMPLE else None)
