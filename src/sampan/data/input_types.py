"""What a provider's samples hold, and the arrays that each kind of value becomes."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sampan.data.batches import Lengths
from sampan.ir.node import Array

_KINDS = ("dense_vector", "sparse_binary_vector", "sparse_vector", "integer_value")
_SUFFIXES = ("", "_sequence", "_sub_sequence")


@dataclass(frozen=True)
class InputType:
    kind: str
    dim: int  # a dense vector's size; every other kind's numbers lie below it
    depth: int  # 0 for one value, 1 for a sequence of them, 2 for a sequence of sequences

    def __post_init__(self) -> None:
        if self.kind not in _KINDS or self.depth not in range(len(_SUFFIXES)):
            raise ValueError(f"there is no input type {self.kind!r} of depth {self.depth!r}")
        if not isinstance(self.dim, int | np.integer) or self.dim < 1:
            raise ValueError(f"{self}: the dimension must be a positive whole number")
        object.__setattr__(self, "dim", int(self.dim))

    def __repr__(self) -> str:
        return f"{self.kind}{_SUFFIXES[self.depth]}({self.dim!r})"

    @property
    def is_sparse(self) -> bool:
        return self.kind.startswith("sparse")

    def columns(self, name: str) -> list[str]:
        """The names of what `convert` returns."""
        return [name, f"{name}_weights"] if self.is_sparse else [name]

    def fields(self, name: str) -> dict[str, str | Lengths]:
        """All the tensors that describe an input, by name, each as a loader is asked for it."""
        lengths = [f"{name}_lengths", f"{name}_inner_lengths"][: self.depth]
        return {
            **{column: column for column in self.columns(name)},
            **{key: Lengths(name, depth) for depth, key in enumerate(lengths, 1)},
        }

    def specimen(self) -> list[Any]:
        """A converted value that has something at every depth."""
        value: Any = {
            "dense_vector": np.zeros(self.dim),
            "sparse_binary_vector": [0],
            "sparse_vector": [(0, 0.0)],
            "integer_value": 0,
        }[self.kind]
        for _ in range(self.depth):
            value = [value]
        return self.convert(value, check=False)

    def convert(self, value: Any, check: bool) -> list[Any]:
        """A copy of `value` for each column, as arrays within lists.

        Its form must be right. With `check`, so must its numbers: in range, distinct and finite.
        """
        return self._convert(value, self.depth, check)

    def _convert(self, value: Any, depth: int, check: bool) -> list[Any]:
        if depth > (0 if self.is_sparse else 1):  # too ragged for one array
            parts = [self._convert(item, depth - 1, check) for item in _items(value)]
            return [[part[column] for part in parts] for column in range(1 + self.is_sparse)]
        if self.kind == "integer_value":
            return [self._indices(value, depth, check)]
        if self.kind == "dense_vector":
            return [_floats(value, (-1,) * depth + (self.dim,), check)]
        if self.kind == "sparse_vector":
            value, given = _unzipped(value)
            weights = _floats(given, (-1,), check)
        indices = self._indices(value, 1, check)
        if check and len(set(indices.tolist())) < len(indices):
            values, counts = np.unique(indices, return_counts=True)
            raise ValueError(f"the index {values[counts > 1][0]} is given twice")
        is_binary = self.kind == "sparse_binary_vector"
        return [indices, np.ones(len(indices), np.float32) if is_binary else weights]

    def _indices(self, value: Any, depth: int, check: bool) -> Any:
        array = _array(value, (-1,) * depth, "biu", "whole number").astype(np.int64)
        if check and (wrong := array[(array < 0) | (array >= self.dim)]).size:
            raise ValueError(f"{wrong[0]} is not from 0 to {self.dim - 1}")
        return array[()]


def dense_vector(dim: int) -> InputType:
    """`dim` floats."""
    return InputType("dense_vector", dim, 0)


def dense_vector_sequence(dim: int) -> InputType:
    """A list of `dense_vector`s."""
    return InputType("dense_vector", dim, 1)


def dense_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `dense_vector`s."""
    return InputType("dense_vector", dim, 2)


def sparse_binary_vector(dim: int) -> InputType:
    """The distinct indices, below `dim`, at which a vector is 1."""
    return InputType("sparse_binary_vector", dim, 0)


def sparse_binary_vector_sequence(dim: int) -> InputType:
    """A list of `sparse_binary_vector`s."""
    return InputType("sparse_binary_vector", dim, 1)


def sparse_binary_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `sparse_binary_vector`s."""
    return InputType("sparse_binary_vector", dim, 2)


def sparse_vector(dim: int) -> InputType:
    """(index, value) pairs, or a dict, with distinct indices below `dim`."""
    return InputType("sparse_vector", dim, 0)


def sparse_vector_sequence(dim: int) -> InputType:
    """A list of `sparse_vector`s."""
    return InputType("sparse_vector", dim, 1)


def sparse_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `sparse_vector`s."""
    return InputType("sparse_vector", dim, 2)


def integer_value(dim: int) -> InputType:
    """A whole number from 0 to below `dim`."""
    return InputType("integer_value", dim, 0)


def integer_value_sequence(dim: int) -> InputType:
    """A list of `integer_value`s."""
    return InputType("integer_value", dim, 1)


def integer_value_sub_sequence(dim: int) -> InputType:
    """A list of lists of `integer_value`s."""
    return InputType("integer_value", dim, 2)


class SampleForm:
    """Reads a sample, in any of its forms, as a value for each column.

    The input that is `ignored` may be in a sample or not, and has no columns.
    """

    def __init__(self, input_types: Mapping[str, InputType], ignored: str | None) -> None:
        self._names = list(input_types)
        self._types = {name: kind for name, kind in input_types.items() if name != ignored}

    def fields(self) -> dict[str, str | Lengths]:
        return {k: x for name, kind in self._types.items() for k, x in kind.fields(name).items()}

    def specimens(self) -> dict[str, Any]:
        """A value for each column, in the order of a sample's."""
        return {
            column: value
            for name, kind in self._types.items()
            for column, value in zip(kind.columns(name), kind.specimen(), strict=True)
        }

    def convert(self, raw: Any, check: bool) -> list[Any]:
        named, values = self._by_name(raw), []
        for name, kind in self._types.items():
            if name not in named:
                raise ValueError(f"it lacks {name!r}, and has {', '.join(map(repr, named))}")
            try:
                values += kind.convert(named[name], check)
            except ValueError as error:
                raise ValueError(f"input {name!r} is {kind}, and {error}") from None
        return values

    def _by_name(self, raw: Any) -> Mapping[str, Any]:
        if isinstance(raw, Mapping) and isinstance(next(iter(raw), None), str):
            return raw
        if len(self._names) == 1:
            return dict.fromkeys(self._names, raw)
        if isinstance(raw, tuple | list):
            for names in (self._names, self._types):
                if len(raw) == len(names):
                    return dict(zip(names, raw, strict=True))
        raise ValueError(
            f"expected a value for each of {', '.join(self._names)}, in a tuple or a dict, "
            f"not {reprlib.repr(raw)}"
        )


def _floats(value: Any, shape: tuple[int, ...], check: bool) -> Array:
    array = _array(value, shape, "biuf", "number").astype(np.float32)
    if check and not np.isfinite(array).all():
        raise ValueError(f"{array[~np.isfinite(array)][0]} is not finite")
    return array


def _array(value: Any, shape: tuple[int, ...], kinds: str, noun: str) -> Array:
    """`shape` has -1 for the length of a sequence."""
    listed = _items(value) if shape else value
    if shape and shape[0] == -1 and not len(listed):
        return np.zeros((0, *shape[1:]))
    try:
        array = np.asarray(listed)
    except ValueError:  # rows of different lengths
        array = np.array(None)
    fits = array.ndim == len(shape) and (not shape or shape[-1] in (-1, array.shape[-1]))
    if fits and array.dtype.kind in kinds:
        return array
    amounts = {(): f"a {noun}", (-1,): f"a list of {noun}s"}
    wanted = amounts.get(shape) or f"{'rows of ' * (len(shape) - 1)}{shape[-1]} {noun}s"
    found = f" of shape {array.shape}" if array.ndim and not fits else ""
    raise ValueError(f"expected {wanted}, not {reprlib.repr(listed)}{found}")


def _items(value: Any) -> Any:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return value
    if isinstance(value, str | bytes | Mapping | np.ndarray) or not isinstance(value, Iterable):
        raise ValueError(f"expected a list, not {reprlib.repr(value)}")
    return list(value)


def _unzipped(value: Any) -> tuple[list[Any], list[Any]]:
    pairs = _items(value.items() if isinstance(value, Mapping) else value)
    try:
        return [index for index, _ in pairs], [weight for _, weight in pairs]
    except (TypeError, ValueError):
        raise ValueError(f"expected (index, value) pairs, not {reprlib.repr(pairs)}") from None
