"""Where a value lives: on the host, as a NumPy array, or on an accelerator.

An operation runs on the accelerator that holds any of its operands, and those on the host follow.
So constants, indices and masks need no device, and neither does a batch of data.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from sampan.ir.node import Node, Primitive

DLPACK_CUDA = 2  # DLPack's number for that kind of device

Place: TypeAlias = "Accelerator | None"  # None is the host
Contents: TypeAlias = "NDArray[Any] | DeviceArray"


class Accelerator(Protocol):
    """A device other than the CPU. `str` gives its name."""

    def evaluate(self, node: Node) -> Contents:
        """The value of an eager node, from those of its inputs."""


class DeviceArray(ABC):
    """A strided array in an accelerator's memory, with the part of NumPy's API that moves data."""

    __slots__ = ()

    place: Accelerator
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    @abstractmethod
    def is_contiguous(self) -> bool: ...

    @abstractmethod
    def may_overlap(self, other: object) -> bool: ...

    @abstractmethod
    def viewed(self, op: Primitive, attrs: dict[str, Any]) -> DeviceArray:
        """The result of a view primitive: on the same memory, if strides can express it."""

    @abstractmethod
    def copy(self) -> DeviceArray:
        """A copy in C order."""

    @abstractmethod
    def __setitem__(self, everything: Any, value: Contents) -> None:
        """`array[...] = value`, for a value of the same shape and dtype, from anywhere."""

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy on the host, once all the work that it depends on is done."""


def place_of(contents: Contents) -> Place:
    return None if isinstance(contents, np.ndarray) else contents.place


def may_share_memory(first: object, second: object) -> bool:
    if isinstance(first, DeviceArray):
        return first.may_overlap(second)
    return isinstance(second, np.ndarray) and np.may_share_memory(first, second)


def is_dense(contents: Contents) -> bool:
    """Whether an array is in C order and can be written to."""
    if isinstance(contents, np.ndarray):
        return contents.flags.carray
    return contents.is_contiguous


def common_place(operation: object, nodes: Iterable[Node]) -> Place:
    found = None
    for node in nodes:
        if node.place is not None and node.place is not found:
            if found is not None:
                raise RuntimeError(
                    f"{operation}: the tensors are on two devices, {found} and {node.place}; "
                    "move them to one with to()"
                )
            found = node.place
    return found
