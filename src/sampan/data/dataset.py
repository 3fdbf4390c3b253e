"""Examples by position: `Dataset` holds them with named fields, and `Lazy` makes them on demand."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

T = TypeVar("T")


class Origin(NamedTuple):
    """Where an example begins."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


class Dataset:
    """Columns of equal length, by name. Methods return new datasets, and change none.

    `dataset["text"]` is a field, `dataset[3]` an example as a dict, and a slice, a list of
    positions or a mask another dataset. `origins` lets errors name each example's line.
    """

    def __init__(
        self, fields: Mapping[str, Iterable[Any]], origins: Sequence[Origin] | None = None
    ) -> None:
        self._fields: dict[str, Any] = {
            name: x if isinstance(x, list | np.ndarray) else list(x) for name, x in fields.items()
        }
        self._origins = origins
        lengths = {name: len(values) for name, values in self._fields.items()}
        if len({*lengths.values(), *([] if origins is None else [len(origins)])}) > 1:
            raise ValueError(f"Dataset: the fields must be equally long, but have {lengths}")

    @staticmethod
    def concatenate(datasets: Sequence[Dataset]) -> Dataset:
        """The examples of several datasets that have the same fields."""
        first = datasets[0]
        for other in datasets:
            if set(other.names) != set(first.names):
                raise ValueError(
                    f"{other.where(0)}: the fields are {', '.join(other.names)}, "
                    f"but before they were {', '.join(first.names)}"
                )
        fields = {name: [x for each in datasets for x in each[name]] for name in first.names}
        origins = [origin for each in datasets for origin in each._origins or ()]
        return Dataset(fields, origins if len(origins) == sum(map(len, datasets)) else None)

    @property
    def names(self) -> list[str]:
        """Those of the fields."""
        return list(self._fields)

    def __len__(self) -> int:
        return len(next(iter(self._fields.values()), ()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} examples of {', '.join(self.names)})"

    @overload
    def __getitem__(self, key: str) -> Sequence[Any]: ...
    @overload
    def __getitem__(self, key: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, key: slice | Iterable[int]) -> Dataset: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._fields:
                raise KeyError(f"there is no field {key!r}; there are: {', '.join(self.names)}")
            return self._fields[key]
        if isinstance(key, int | np.integer):
            return {name: values[key] for name, values in self._fields.items()}
        positions = range(len(self))[key] if isinstance(key, slice) else _positions(key, len(self))
        fields = {name: _take(values, positions) for name, values in self._fields.items()}
        return Dataset(fields, self._origins and _take(self._origins, positions))

    def where(self, position: int) -> str:
        """The file and line of an example, or else its number."""
        return str(self._origins[position]) if self._origins else f"example {position + 1}"

    def with_fields(self, /, **fields: Iterable[Any]) -> Dataset:
        """With these fields added or replaced."""
        return Dataset(self._fields | fields, self._origins)

    def select(self, *names: str) -> Dataset:
        """With only these fields."""
        return Dataset({name: self[name] for name in names}, self._origins)

    def map(self, function: Callable[[Any], Any], source: str, into: str | None = None) -> Dataset:
        """With `function` of each value of `source`, in the field `into` or else in its place."""
        values: list[Any] = []
        try:
            values.extend(map(function, self[source]))
        except ValueError as error:
            raise ValueError(f"{self.where(len(values))}, {source}: {error}") from None
        return self.with_fields(**{into or source: values})

    def filter(self, keep: Callable[[dict[str, Any]], bool]) -> Dataset:
        """The examples for which `keep`, given each as a dict, is true."""
        return self[[position for position, example in enumerate(self) if keep(example)]]

    def split(
        self, share: float, seed: int = 0, stratify: str | None = None
    ) -> tuple[Dataset, Dataset]:
        """The rest, and a random `share` that is held out, each in its present order.

        With `stratify`, each value of that field gives at most its share, rounded up, and keeps an
        example in the rest. If no value occurs twice, the field is ignored.
        """
        if not 0 < share < 1:
            raise ValueError(f"split: the share must lie between 0 and 1, not {share}")
        groups: dict[str, list[int]] = defaultdict(list)
        for position in np.random.default_rng(seed).permutation(len(self)).tolist():
            groups[repr(self[stratify][position]) if stratify else ""].append(position)
        held: list[int] = []
        seen = 0
        for positions in sorted(groups.values(), key=len):  # what small groups owe, the next pay
            seen += len(positions)
            wanted = max(round(share * seen), seen == len(self)) - len(held)
            most = math.ceil(round(share * len(positions), 9))  # 0.1 * 70 is a little over 7
            held += positions[: min(wanted, most, len(positions) - 1)]
        if not held and stratify:
            return self.split(share, seed)
        if not held:
            raise ValueError(f"{len(self)} examples are too few to hold any out; give --valid")
        return self[sorted(set(range(len(self))).difference(held))], self[sorted(held)]


class Lazy(Sequence[T]):
    def __init__(self, make: Callable[[int], T], count: int) -> None:
        self._make, self._positions = make, range(count)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, key: int) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: int | slice) -> T | list[T]:
        if isinstance(key, slice):
            return list(map(self._make, self._positions[key]))
        return self._make(self._positions[key])


def _positions(key: Iterable[Any], count: int) -> list[int]:
    """Booleans are a mask, as in NumPy, and never the positions 0 and 1."""
    items = key.tolist() if hasattr(key, "tolist") else list(key)
    if not (items and all(isinstance(x, bool | np.bool_) for x in items)):
        return list(map(operator.index, items))
    if len(items) != count:
        raise IndexError(f"Dataset: the mask has {len(items)} entries, for {count} examples")
    return np.flatnonzero(items).tolist()


def _take(values: Any, positions: Sequence[int]) -> Any:
    if isinstance(values, np.ndarray):
        return values[np.asarray(positions, np.int64)]
    return [values[position] for position in positions]
