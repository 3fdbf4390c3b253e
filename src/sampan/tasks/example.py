"""What a task's network takes and gives, for exporting and outlining it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import zeros
from sampan.ir.dtypes import DType
from sampan.nn import Module

# A dtype, and for each axis its size, or a name if the size may vary
Form: TypeAlias = tuple[DType, Sequence[int | str]]

MAX_MADE_UP = 1 << 27  # numbers in an input that only a model's declared sizes ask for


class Example(NamedTuple):
    module: Module
    inputs: dict[str, Tensor]  # in the order of the call
    dynamic_axes: dict[str, dict[int, str]]
    output_names: list[str]

    @classmethod
    def of(cls, module: Module, inputs: Mapping[str, Form], outputs: Sequence[str]) -> Example:
        """On zeros. Each named axis gets a small size of its own."""
        sizes: dict[str, int] = {}
        tensors, dynamic = {}, {}
        for name, (dtype, axes) in inputs.items():
            shape = [x if isinstance(x, int) else sizes.setdefault(x, len(sizes) + 2) for x in axes]
            if math.prod(shape) > MAX_MADE_UP:
                raise ValueError(
                    f"the input {name!r} has the sizes {tuple(axes)}, but an example of it may "
                    f"have at most {MAX_MADE_UP:,} numbers"
                )
            tensors[name] = zeros(shape, dtype=dtype)
            dynamic[name] = {n: axis for n, axis in enumerate(axes) if isinstance(axis, str)}
        return cls(module, tensors, dynamic, list(outputs))


class WithForward(Module):
    """A network's layers and weights, under their own names, with another `forward`."""

    def __init__(self, network: Module, forward: Callable[..., Any]) -> None:
        self.forward = forward
        for kind in ("_parameters", "_buffers", "_modules"):
            vars(self)[kind] = dict(getattr(network, kind))
