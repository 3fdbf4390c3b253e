"""A graph of ONNX's operators as plain data: what is imported, exported and kept in model files."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sampan.ir.node import Array


@dataclass(frozen=True)
class Port:
    """An input or output. An axis has a size, a name, or None; the rank may be unknown too."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None


@dataclass(frozen=True)
class Operation:
    """One use of an operator. An empty name stands for an input or output that is left out."""

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Numbers, texts, lists of those, arrays and graphs
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""


@dataclass
class OperatorGraph:
    """Operations in the order in which they run. A nested graph may read its parents' values."""

    opset: int
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    tensors: dict[str, Array] = field(default_factory=dict)  # weights and constants
    frozen: set[str] = field(default_factory=set)  # tensors that are not to be learnt
