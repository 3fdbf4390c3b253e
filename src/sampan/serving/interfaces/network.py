"""The task of an imported network, which takes arrays or images."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, WithJsonSchema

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
from sampan.serving.interfaces.base import Control, Figure, Interface, TopK, record
from sampan.serving.interfaces.images import IMAGE_SCHEMA, blank_image, from_base64, pixels_in
from sampan.serving.limits import RefusalError, require_at_most

if TYPE_CHECKING:
    from sampan.tasks.network import NetworkModel

_SIDE_OF_ANY_IMAGE = 224


class Tensors(Interface["NetworkModel"]):
    """An input is an image, or one example's numbers as lists, or an object of those by name."""

    def __init__(self, model: NetworkModel) -> None:
        super().__init__(model)
        model._warn_if_untrained()
        self._rule = model.network.preparation
        self._shapes = {x.name: model._sampler._wanted(x) for x in model._ports.inputs}
        if not self._rule:
            require_sendable(sum(math.prod(_sizes(x, 1)) for x in self._shapes.values()))
        arrays = {name: nested_schema({"type": "number"}, x) for name, x in self._shapes.items()}
        forms: list[Any] = [{"type": "object", "properties": arrays, "required": list(arrays)}]
        if len(arrays) == 1:
            forms += arrays.values()
        if self._rule:
            forms.append(IMAGE_SCHEMA)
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
            self.form, self.packing = [json_control(*x) for x in self.example.items()], "object"

    def sample(self, length: int) -> Any:
        if self._rule:
            return blank_image(8 if self._rule.size else _SIDE_OF_ANY_IMAGE + length - 1)
        return {name: np.ones(_sizes(x, length), int).tolist() for name, x in self._shapes.items()}

    def rehearse(self, body: dict[str, Any]) -> None:
        with suppress(ValueError, ArithmeticError, RefusalError):  # a graph need not take them all
            super().rehearse(body)

    def check(self, inputs: list[Any], **options: Any) -> list[Checked]:
        if self._rule:
            is_resized = self._rule.size is not None
            limit = limits.MAX_PIXELS if is_resized else limits.MAX_VALUES
            require_at_most(limit, pixels_in(inputs), "pixels")
        return [
            Checked(x, ()) if isinstance(x, bytes) else self._arrays(x, number)
            for number, x in enumerate(inputs)
        ]

    def _arrays(self, given: Any, number: int) -> Checked:
        try:
            for value in self.model._sampler._by_name(given).values():
                padded_shape(value)
        except ValueError as error:
            raise ValueError(f"inputs[{number}]: {error}") from None
        sample = self.model._sampler.sample(given, number + 1)
        for array, wanted in zip(sample.arrays, self._shapes.values(), strict=True):
            axes = zip(array.shape, wanted or [None] * array.ndim, strict=True)
            require_short([size for size, axis in axes if not isinstance(axis, int)])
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

        return by_shape(predict, inputs)


def _sizes(shape: Sequence[int | str | None] | None, length: int) -> list[int]:
    """With `length` for the axes that are open."""
    return [x if isinstance(x, int) else length for x in shape or ()]
