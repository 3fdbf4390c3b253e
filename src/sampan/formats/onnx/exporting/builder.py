"""Writes operations into a graph, with fresh names, shared constants and sizes as values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sampan.formats.onnx.elements import number_of
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.ir.dtypes import DType, int64
from sampan.ir.node import Array
from sampan.ir.sizes import Dim, Quotient, Size, Symbol

OPSET = 18

_LARGEST_INLINE = 64  # elements; a larger constant is kept with the weights


class Builder:
    """Constants and sizes go into the outermost graph, which nested ones may read."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.root = self._current = OperatorGraph(OPSET)
        self.axes: dict[Symbol, tuple[str, int]] = {}  # an input and its axis of that size
        self._reserved = set(reserved)
        self._numbers = itertools.count()
        self._shared: dict[Any, str] = {}

    def fresh(self, stem: str) -> str:
        names = (f"{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)

    def add(self, type: str, *inputs: str, label: str = "", **attributes: Any) -> str:
        """The name of the operation's one result."""
        return self.add_several(type, inputs, 1, label, **attributes)[0]

    def add_several(
        self, type: str, inputs: Sequence[str], count: int, label: str = "", **attributes: Any
    ) -> list[str]:
        outputs = [self.fresh(type.lower()) for _ in range(count)]
        name = f"{outputs[0]} ({label})" if label else outputs[0]
        operation = Operation(type, tuple(inputs), tuple(outputs), attributes, name)
        self._current.operations.append(operation)
        return outputs

    @contextmanager
    def writing(self, graph: OperatorGraph) -> Iterator[OperatorGraph]:
        outer, self._current = self._current, graph
        try:
            yield graph
        finally:
            self._current = outer

    def constant(self, array: Array) -> str:
        if array.size > _LARGEST_INLINE:
            self.root.tensors[name := self.fresh("constant")] = array
            return name
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._shared:
            with self.writing(self.root):
                self._shared[key] = self.add("Constant", value=array)
        return self._shared[key]

    def scalar(self, value: float | Dim, dtype: DType) -> str:
        if not isinstance(value, Size):
            return self.constant(np.array(value).astype(dtype.numpy))
        size = self._outside("Squeeze", self._size(value), self.sizes(0))
        return size if dtype is int64 else self._outside("Cast", size, to=number_of(dtype))

    def sizes(self, *sizes: Dim) -> str:
        """An int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = list(map(self._size, sizes))
        return parts[0] if len(parts) == 1 else self._outside("Concat", *parts, axis=0)

    def arange(self, length: Dim) -> str:
        return self._outside("Range", *(self.scalar(n, int64) for n in (0, length, 1)))

    def _size(self, size: Dim) -> str:
        """A vector of one element."""
        if isinstance(size, int):
            return self.sizes(size)
        products = []
        for monomial, coefficient in size.terms.items():
            factors = list(map(self._atom, monomial))
            factors += [self.sizes(coefficient)] if coefficient != 1 or not monomial else []
            products.append(functools.reduce(functools.partial(self._outside, "Mul"), factors))
        return functools.reduce(functools.partial(self._outside, "Add"), products)

    def _atom(self, atom: Symbol | Quotient) -> str:
        if isinstance(atom, Symbol):
            source, axis = self.axes[atom]
            return self._outside("Shape", source, start=axis, end=axis + 1)
        numerator, denominator = map(self._size, atom)
        remainder = self._outside("Mod", numerator, denominator)  # Div alone rounds toward zero
        return self._outside("Div", self._outside("Sub", numerator, remainder), denominator)

    def _outside(self, type: str, *inputs: str, **attributes: int) -> str:
        key = type, inputs, *attributes.items()
        if key not in self._shared:
            with self.writing(self.root):
                self._shared[key] = self.add_several(type, inputs, 1, "", **attributes)[0]
        return self._shared[key]
