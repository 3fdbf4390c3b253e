"""Random nodes. Each element depends only on the seed, the draw's number and its own position.

All devices share one seed and one counter, which live on the host, and so draw the same numbers.
"""

from __future__ import annotations

import math
import os

import numpy as np

from sampan.core.context import context
from sampan.core.promotion import Value, fit
from sampan.core.storage import Storage
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Node
from sampan.ir.placement import Place
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.sources import arange
from sampan.ir.primitives.views import broadcast, detach, reshape
from sampan.ir.sizes import Dim, Shape, example, numel

MAX_ELEMENTS = 2**31 - 1  # in one draw: a position is an int32

seed = Storage(None, np.array(int.from_bytes(os.urandom(7))))
counter = Storage(None, np.array(0))


def next_number() -> Node:
    """The number that the next draw will have."""
    scope = context.scope
    return scope.first_draw + scope.draws if scope and scope.first_draw else counter.read()


def advance(count: Dim) -> None:
    scope = context.scope
    if scope and scope.first_draw:
        scope.draws += count
    else:
        counter.write((), counter.read() + count)


def bits(shape: Shape, place: Place) -> Node:
    """32 random bits an element, as int32."""
    if example(numel(shape)) > MAX_ELEMENTS:
        raise ValueError(f"one random draw holds at most {MAX_ELEMENTS:,} elements")
    positions = reshape(arange(numel(shape), dtypes.int32, place), shape)
    result = ew.RANDOM_BITS(
        broadcast(seed.read(), shape), broadcast(next_number(), shape), positions
    )
    advance(1)
    return result


def integers(shape: Shape, place: Place) -> Node:
    """Non-negative int64 values of 62 random bits."""
    high, low = (ew.cast(bits(shape, place) & (2**31 - 1), dtypes.int64) for _ in range(2))
    return high * 2**31 + low


def uniform(shape: Shape, dtype: DType, place: Place) -> Node:
    """Values in [0, 1), with as many random bits as the dtype holds exactly."""
    if not dtype.is_floating_point:
        raise TypeError(f"uniform and normal draws are floating point, not {dtype.name}")
    width = dtype.digits
    source = bits if width < 32 else integers
    return ew.cast(source(shape, place) & (2**width - 1), dtype) * 2.0**-width


def normal(shape: Shape, dtype: DType, place: Place) -> Node:
    """Standard normal values, by the Box-Muller transform."""
    if dtype.is_half:
        return ew.cast(normal(shape, dtypes.float32, place), dtype)
    radius = ew.SQRT(ew.LOG(1 - uniform(shape, dtype, place)) * -2)
    return radius * ew.COS(uniform(shape, dtype, place) * math.tau)


def bernoulli(probability: Value, shape: Shape, place: Place) -> Node:
    if isinstance(probability, int | float) and not 0 <= probability <= 1:
        raise ValueError(f"bernoulli: the probability {probability} is not between 0 and 1")
    threshold = detach(fit("bernoulli", probability, shape, dtypes.float32))
    return uniform(shape, dtypes.float32, place) < threshold
