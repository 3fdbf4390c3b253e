"""The tasks whose networks are the user's own, and take arrays of numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BaseModel, WithJsonSchema

from sampan.data.images.decoding import count_pixels
from sampan.data.input_types import InputType
from sampan.serving import limits
from sampan.serving.interfaces.base import (
    LARGEST_NUMBER,
    Control,
    Figure,
    Interface,
    TopK,
    record,
    values_of,
)
from sampan.serving.interfaces.images import IMAGE_SCHEMA, blank_image, from_base64
from sampan.serving.limits import RefusalError, require_at_most
from sampan.tasks.custom import CustomModel

if TYPE_CHECKING:
    from sampan.tasks.network import NetworkModel

MAX_AXES = 8
_LARGEST_EXAMPLE = 1000  # numbers; the page leaves a larger one out
_SIDE_OF_ANY_IMAGE = 224


class Checked(NamedTuple):
    value: Any  # as the model's `predict` takes it
    shapes: tuple[tuple[int, ...], ...]


class ClassNumber(BaseModel):
    label: int
    probabilities: list[Figure]


class ClassNumbers(BaseModel):
    labels: list[Any]


class Values(BaseModel):
    values: list[Figure]


class Probabilities(BaseModel):
    probabilities: list[Figure]


class Samples(Interface[CustomModel]):
    """An input is a sample as the provider would yield it, by name and without its label."""

    packing = "object"

    def __init__(self, model: CustomModel) -> None:
        super().__init__(model)
        self._types = model._inputs
        _require_sendable(sum(x.dim for x in self._types.values() if x.kind == "dense_vector"))
        schemas = {name: _schema_of(kind) for name, kind in self._types.items()}
        fields = {name: Annotated[Any, WithJsonSchema(x)] for name, x in schemas.items()}
        self.input_type = record("Sample", fields)
        objective = model.objective
        if objective.has_classes:
            self.output_type = ClassNumbers if objective.label.depth else ClassNumber
        else:
            self.output_type = Probabilities if objective.name == "bce_with_logits" else Values
        self.form = [_control(name, value) for name, value in self.example.items()]

    def sample(self, length: int) -> dict[str, Any]:
        return {name: _sample_of(kind, length) for name, kind in self._types.items()}

    def check(self, inputs: list[Any], **options: Any) -> list[Checked]:
        checked = []
        for number, given in enumerate(inputs):
            values, shapes = dict(zip(self._types, values_of(given), strict=True)), []
            for name, kind in self._types.items():
                try:
                    shapes.append(shape := _padded_shape(values[name]))
                    _require_short(shape[: kind.depth])
                    kind.convert(values[name], check=True)
                except ValueError as error:
                    raise ValueError(f"inputs[{number}].{name}: {error}") from None
            checked.append(Checked(values, tuple(shapes)))
        padded = sum(math.prod(shape) for x in checked for shape in x.shapes)
        require_at_most(limits.MAX_VALUES, padded, "numbers after padding")
        return checked

    def answer(self, inputs: list[Checked], **options: Any) -> list[dict[str, Any]]:
        return _by_shape(self.model.predict, inputs)


class Tensors(Interface["NetworkModel"]):
    """An input is an image, or one example's numbers as lists, or an object of those by name."""

    def __init__(self, model: NetworkModel) -> None:
        super().__init__(model)
        model._warn_if_untrained()
        self._rule = model.network.preparation
        self._shapes = {x.name: model._sampler._wanted(x) for x in model._ports.inputs}
        if not self._rule:
            _require_sendable(sum(math.prod(_sizes(x, 1)) for x in self._shapes.values()))
        arrays = {name: _nested({"type": "number"}, x) for name, x in self._shapes.items()}
        forms = [{"type": "object", "properties": arrays, "required": list(arrays)}]
        forms += [*arrays.values()] * (len(arrays) == 1) + [IMAGE_SCHEMA] * bool(self._rule)
        read = AfterValidator(lambda x: from_base64(x) if self._rule and isinstance(x, str) else x)
        self.input_type = Annotated[Any, read, WithJsonSchema({"anyOf": forms})]

        fields: dict[str, Any] = {"outputs": dict[str, Any]}
        if model._meaning.has_classes:
            self.options = {"top_k": (TopK, model.settings.top_k)}
            self.labels_images = self._rule is not None
            fields |= {"label": str, "probabilities": dict[str, Figure]}
        self.output_type = record("Answer", fields, BaseModel)
        if self._rule:
            self.form = [Control("image", "image")]
        else:
            self.form, self.packing = [_control(*x) for x in self.example.items()], "object"

    def sample(self, length: int) -> Any:
        if self._rule:
            return blank_image(8 if self._rule.size else _SIDE_OF_ANY_IMAGE + length - 1)
        return {name: np.ones(_sizes(x, length), int).tolist() for name, x in self._shapes.items()}

    def rehearse(self, body: dict[str, Any]) -> None:
        with suppress(ValueError, ArithmeticError, RefusalError):  # a graph need not take them all
            super().rehearse(body)

    def check(self, inputs: list[Any], **options: Any) -> list[Checked]:
        images = {n: x for n, x in enumerate(inputs, 1) if isinstance(x, bytes)}
        pixels = sum(count_pixels(x, f"image {n}") for n, x in images.items())
        if images and not self._rule:
            raise ValueError("this network takes no images")
        is_resized = self._rule is None or self._rule.size is not None
        require_at_most(limits.MAX_PIXELS if is_resized else limits.MAX_VALUES, pixels, "pixels")
        return [
            Checked(x, ()) if isinstance(x, bytes) else self._arrays(x, number)
            for number, x in enumerate(inputs)
        ]

    def _arrays(self, given: Any, number: int) -> Checked:
        try:
            for value in self.model._sampler._by_name(given).values():
                _padded_shape(value)
        except ValueError as error:
            raise ValueError(f"inputs[{number}]: {error}") from None
        sample = self.model._sampler.sample(given, number + 1)
        for array, wanted in zip(sample.arrays, self._shapes.values(), strict=True):
            axes = zip(array.shape, wanted or [None] * array.ndim, strict=True)
            _require_short([size for size, axis in axes if not isinstance(axis, int)])
        arrays = dict(zip(self._shapes, sample.arrays, strict=True))
        return Checked(arrays, tuple(x.shape for x in sample.arrays))

    def answer(self, inputs: list[Checked], **options: Any) -> list[dict[str, Any]]:
        """Outputs are counted before they become lists, as a small image may get a large one."""
        model, count = self.model, 0

        def predict(examples: list[Any]) -> Iterator[dict[str, Any]]:
            nonlocal count
            for outputs in model._outputs(examples):
                count += sum(x.size for x in outputs.values())
                require_at_most(limits.MAX_ANSWERED, count, "numbers in the answer")
                yield model._meaning.answer(outputs, options.get("top_k", model.settings.top_k))

        return _by_shape(predict, inputs)


def _by_shape(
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


def _padded_shape(value: Any) -> tuple[int, ...]:
    """The longest list at each depth. Anything but lists of float32's numbers is refused."""
    shape: list[int] = []
    level = [value]
    while any(type(x) is list for x in level):
        if len(shape) == MAX_AXES or not all(type(x) is list for x in level):
            raise ValueError(f"lists must be nested equally deep, and at most {MAX_AXES} deep")
        shape.append(max(map(len, level)))
        level = [item for items in level for item in items]
    for x in level:
        if type(x) not in (int, float, bool) or abs(x) > LARGEST_NUMBER:
            raise ValueError(f"expected numbers that float32 can hold, not {x!r:.40}")
    return tuple(shape)


def _sizes(shape: Sequence[int | str | None] | None, length: int) -> list[int]:
    """With `length` for the axes that are open."""
    return [x if isinstance(x, int) else length for x in shape or ()]


def _require_sendable(numbers: int) -> None:
    if numbers > limits.MAX_VALUES:
        raise ValueError(
            f"the model cannot be served: one input has {numbers:,} numbers, and a request may "
            f"hold {limits.MAX_VALUES:,}"
        )


def _require_short(lengths: Sequence[int]) -> None:
    require_at_most(limits.MAX_SEQUENCE_LENGTH, max(lengths, default=0), "steps in a sequence")


def _nested(item: dict[str, Any], shape: Sequence[int | str | None] | None) -> dict[str, Any]:
    """The JSON schema of lists of this shape."""
    for size in reversed(shape or ()):
        bounds = {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
        item = {"type": "array", "items": item, **bounds}
    return {} if shape is None else item


def _schema_of(kind: InputType) -> dict[str, Any]:
    number, index = {"type": "number"}, {"type": "integer", "minimum": 0, "maximum": kind.dim - 1}
    one = {
        "integer_value": index,
        "dense_vector": _nested(number, [kind.dim]),
        "sparse_binary_vector": _nested(index, [None]),
        "sparse_vector": _nested({"type": "array", "prefixItems": [index, number]}, [None]),
    }[kind.kind]
    return {**_nested(one, [None] * kind.depth), "description": repr(kind)}


def _sample_of(kind: InputType, length: int) -> Any:
    indices = list(range(min(length, kind.dim)))
    value: Any = {
        "integer_value": 0,
        "dense_vector": [0.5] * kind.dim if kind.kind == "dense_vector" else None,
        "sparse_binary_vector": indices,
        "sparse_vector": [[index, 0.5] for index in indices],
    }[kind.kind]
    for depth in range(kind.depth):
        value = [value] * (length if depth == kind.depth - 1 else (length + 1) // 2)
    return value


def _control(name: str, example: Any) -> Control:
    return Control(name, "json", example if np.size(example) <= _LARGEST_EXAMPLE else None)
