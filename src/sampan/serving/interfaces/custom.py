"""The task whose network and input types are the user's own."""

from __future__ import annotations

import math
from typing import Annotated, Any

from pydantic import BaseModel, WithJsonSchema

from sampan.data.input_types import InputType
from sampan.serving import limits
from sampan.serving.interfaces.arrays import (
    Checked,
    by_shape,
    json_control,
    nested_schema,
    padded_shape,
    require_sendable,
    require_short,
)
from sampan.serving.interfaces.base import Figure, Interface, record, values_of
from sampan.serving.limits import require_at_most
from sampan.tasks.custom import CustomModel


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
    shares_batches = False  # the network may mix its rows, and so one client's data with another's

    def __init__(self, model: CustomModel) -> None:
        super().__init__(model)
        self._types = model._inputs
        require_sendable(sum(x.dim for x in self._types.values() if x.kind == "dense_vector"))
        schemas = {name: _schema_of(kind) for name, kind in self._types.items()}
        fields = {name: Annotated[Any, WithJsonSchema(x)] for name, x in schemas.items()}
        self.input_type = record("Sample", fields)
        objective = model.objective
        if objective.has_classes:
            self.output_type = ClassNumbers if objective.label.depth else ClassNumber
        else:
            self.output_type = Probabilities if objective.name == "bce_with_logits" else Values
        self.form = [json_control(name, value) for name, value in self.example.items()]

    def sample(self, length: int) -> dict[str, Any]:
        return {name: _sample_of(kind, length) for name, kind in self._types.items()}

    def check(self, inputs: list[Any], **options: Any) -> list[Checked]:
        checked = []
        for number, given in enumerate(inputs):
            values, shapes = dict(zip(self._types, values_of(given), strict=True)), []
            for name, kind in self._types.items():
                try:
                    shapes.append(shape := padded_shape(values[name]))
                    require_short(shape[: kind.depth])
                    kind.convert(values[name], check=True)
                except ValueError as error:
                    raise ValueError(f"inputs[{number}].{name}: {error}") from None
            checked.append(Checked(values, tuple(shapes)))
        padded = sum(math.prod(shape) for x in checked for shape in x.shapes)
        require_at_most(limits.MAX_VALUES, padded, "numbers after padding")
        return checked

    def answer(self, inputs: list[Checked], **options: Any) -> list[dict[str, Any]]:
        return by_shape(self.model.predict, inputs)


def _schema_of(kind: InputType) -> dict[str, Any]:
    number, index = {"type": "number"}, {"type": "integer", "minimum": 0, "maximum": kind.dim - 1}
    one = {
        "integer_value": index,
        "dense_vector": nested_schema(number, [kind.dim]),
        "sparse_binary_vector": nested_schema(index, [None]),
        "sparse_vector": nested_schema({"type": "array", "prefixItems": [index, number]}, [None]),
    }[kind.kind]
    return {**nested_schema(one, [None] * kind.depth), "description": repr(kind)}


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
