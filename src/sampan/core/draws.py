"""Random nodes. Each element depends only on the seed, the draw's number and its own position.

A generator's seed and counter live on the host and serve all devices, which draw the same numbers.
"""

from __future__ import annotations

import math
import operator
import os
from typing import Self

import numpy as np

from sampan.core.context import context, shared_state
from sampan.core.device import Device
from sampan.core.promotion import Value, fit
from sampan.core.storage import Storage
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Node
from sampan.ir.placement import Place
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.sources import arange, literal
from sampan.ir.primitives.views import broadcast, detach, reshape
from sampan.ir.sizes import Dim, Shape, example, numel

MAX_ELEMENTS = 2**31 - 1  # in one draw: a position is an int32


class Counter(Storage):
    """A generator's number of draws. Whoever reads and advances it holds `shared_state`."""

    __slots__ = ()


_NO_PROBABILITY = ew.Failure(ValueError, "bernoulli: a probability is not between 0 and 1")


class Generator:
    """A stream of random numbers beside the global one, for any device. Its first seed is 0."""

    def __init__(self, device: str | Device = "cpu") -> None:
        self.device = Device(device)
        self._seed = Storage(None, np.array(0))
        self._counter = Counter(None, np.array(0))
        self.manual_seed(0)  # in a compiled function, this restarts it on each call

    def manual_seed(self, seed: int) -> Self:
        wrapped = (operator.index(seed) + 2**63) % 2**64 - 2**63
        with shared_state:
            self._seed.write((), literal(np.array(wrapped, np.int64)))
            self._counter.write((), literal(np.array(0, np.int64)))
        return self

    def _next_number(self) -> Node:
        """The number that the next draw will have."""
        scope = context.scope
        if scope and scope.is_cell and self is not default:
            raise RuntimeError("a scan's cell can draw only from the global generator")
        return (
            scope.first_draw + scope.draws if scope and scope.first_draw else self._counter.read()
        )

    def _advance(self, count: Dim) -> None:
        scope = context.scope
        if scope and scope.first_draw:
            scope.draws += count
        else:
            self._counter.write((), self._counter.read() + count)


default = Generator().manual_seed(int.from_bytes(os.urandom(7)))


def bits(shape: Shape, place: Place, generator: Generator | None = None) -> Node:
    """32 random bits an element, as int32."""
    if example(numel(shape)) > MAX_ELEMENTS:
        raise ValueError(f"one random draw holds at most {MAX_ELEMENTS:,} elements")
    positions = reshape(arange(numel(shape), dtypes.int32, place), shape)
    source = generator or default
    with shared_state:
        seed, number = (broadcast(x, shape) for x in (source._seed.read(), source._next_number()))
        result = ew.RANDOM_BITS(seed, number, positions)
        source._advance(1)
    return result


def integers(shape: Shape, place: Place, generator: Generator | None = None) -> Node:
    """Non-negative int64 values of 62 random bits."""
    high, low = (
        ew.cast(bits(shape, place, generator) & (2**31 - 1), dtypes.int64) for _ in range(2)
    )
    return high * 2**31 + low


def uniform(shape: Shape, dtype: DType, place: Place, generator: Generator | None = None) -> Node:
    """Values in [0, 1), with as many random bits as the dtype holds exactly."""
    if not dtype.is_floating_point:
        raise TypeError(f"uniform and normal draws are floating point, not {dtype.name}")
    width = dtype.digits
    source = bits if width < 32 else integers
    return ew.cast(source(shape, place, generator) & (2**width - 1), dtype) * 2.0**-width


def normal(shape: Shape, dtype: DType, place: Place, generator: Generator | None = None) -> Node:
    """Standard normal values, by the Box-Muller transform."""
    if dtype.is_half:
        return ew.cast(normal(shape, dtypes.float32, place, generator), dtype)
    radius = ew.SQRT(ew.LOG(1 - uniform(shape, dtype, place, generator)) * -2)
    return radius * ew.COS(uniform(shape, dtype, place, generator) * math.tau)


def bernoulli(
    probability: Value, shape: Shape, place: Place, generator: Generator | None = None
) -> Node:
    if isinstance(probability, int | float) and not 0 <= probability <= 1:
        raise ValueError(f"bernoulli: the probability {probability} is not between 0 and 1")
    threshold = detach(fit("bernoulli", probability, shape, dtypes.float32))
    if isinstance(probability, Node):
        is_bad = ew.NOT((threshold >= 0) & (threshold <= 1))
        threshold = ew.checked(threshold, is_bad, _NO_PROBABILITY)
    return uniform(shape, dtypes.float32, place, generator) < threshold
