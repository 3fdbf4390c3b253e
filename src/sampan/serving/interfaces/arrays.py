"""Arrays of numbers as nested lists, which the networks that are the user's own take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sampan.serving import limits
from sampan.serving.interfaces.base import LARGEST_NUMBER, Control
from sampan.serving.limits import require_at_most

MAX_AXES = 8
_LARGEST_EXAMPLE = 1000  # numbers; the page leaves a larger one out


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
        if type(x) not in (int, float, bool) or abs(x) > LARGEST_NUMBER:
            raise ValueError(f"expected numbers that float32 can hold, not {x!r:.40}")
    return tuple(shape)


def require_sendable(numbers: int) -> None:
    if numbers > limits.MAX_VALUES:
        raise ValueError(
            f"the model cannot be served: one input has {numbers:,} numbers, and a request may "
            f"hold {limits.MAX_VALUES:,}"
        )


def require_short(lengths: Sequence[int]) -> None:
    require_at_most(limits.MAX_SEQUENCE_LENGTH, max(lengths, default=0), "steps in a sequence")


def nested_schema(item: dict[str, Any], shape: Sequence[int | str | None] | None) -> dict[str, Any]:
    """The JSON schema of lists of this shape."""
    for size in reversed(shape or ()):
        bounds = {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
        item = {"type": "array", "items": item, **bounds}
    return {} if shape is None else item


def json_control(name: str, example: Any) -> Control:
    return Control(name, "json", example if np.size(example) <= _LARGEST_EXAMPLE else None)
