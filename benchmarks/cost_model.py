"""What a step of synchronous data-parallel training should cost on many nodes.

Each node keeps its own batch as nodes are added, and has a full-duplex link to a switch that never
congests. A message of n bytes takes `latency + n / bandwidth`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist, linear_regression
from typing import NamedTuple

BACKWARD_SHARE = 2 / 3  # of a step: it has two products for each of the forward pass's
MEETINGS = 2  # all-reduces of a few bytes between steps: on the batch, and on whether to stop


@dataclass(frozen=True)
class Network:
    latency: float  # seconds
    bandwidth: float  # bytes a second, each way
    summing: float  # bytes a second that a node adds to others


@dataclass(frozen=True)
class Step:
    """Of one node that trains alone."""

    seconds: float  # the mean
    deviation: float  # from step to step, in seconds
    buckets: tuple[int, ...]  # the gradient's bytes, in the order in which backward finishes them


class Traffic(NamedTuple):
    """Along the longest path through one all-reduce. Volumes are multiples of the buffer."""

    messages: int
    sent: float
    summed: float

    def seconds(self, size: int, network: Network) -> float:
        per_byte = self.sent / network.bandwidth + self.summed / network.summing
        return self.messages * network.latency + size * per_byte


def ring(nodes: int) -> Traffic:
    """Each node's piece goes round once to be summed, and once more to be handed out."""
    others = (nodes - 1) / nodes
    return Traffic(2 * (nodes - 1), 2 * others, others)


def halving(nodes: int) -> Traffic:
    """Pairs swap halves, then quarters, and so on, and then retrace their steps.

    Nodes beyond a power of two first hand their buffer to another, and at the end get the sum back.
    """
    rounds = nodes.bit_length() - 1
    others, folds = 1 - 2.0**-rounds, int(nodes > 2**rounds)
    return Traffic(2 * (rounds + folds), 2 * (others + folds), others + folds)


ALGORITHMS: dict[str, Callable[[int], Traffic]] = {"ring": ring, "halving": halving}


def all_reduce_seconds(size: int, nodes: int, network: Network, algorithm: str | None) -> float:
    """With None, by the algorithm that is faster for this size."""
    names = ALGORITHMS if algorithm is None else [algorithm]
    return min(ALGORITHMS[name](nodes).seconds(size, network) for name in names)


def straggling(nodes: int) -> float:
    """How many deviations the slowest node is behind the mean, if times are independent and normal.

    This is Blom's approximation to the expected maximum.
    """
    return NormalDist().inv_cdf((nodes - 0.375) / (nodes + 0.25))


def step_seconds(
    step: Step, nodes: int, network: Network, algorithm: str | None = None, overlap: bool = True
) -> float:
    """Buckets cross one at a time, each once the slowest node has finished it.

    With `overlap`, backward finishes bytes at an even rate. Without, all wait for its end.
    """
    computed = step.seconds + step.deviation * straggling(nodes)
    backward, total = BACKWARD_SHARE * step.seconds * overlap, sum(step.buckets)
    exchanged = 0.0
    for size, finished in zip(step.buckets, itertools.accumulate(step.buckets), strict=True):
        ready = computed - backward * (1 - finished / total)
        exchanged = max(exchanged, ready) + all_reduce_seconds(size, nodes, network, algorithm)
    return exchanged + MEETINGS * all_reduce_seconds(0, nodes, network, algorithm)


def efficiency(
    step: Step, nodes: int, network: Network, algorithm: str | None = None, overlap: bool = True
) -> float:
    """The throughput, as a share of that of so many independent nodes."""
    return step.seconds / step_seconds(step, nodes, network, algorithm, overlap)


def fitted_network(seconds: Mapping[int, float], nodes: int, summing: float) -> Network:
    """The network on which `halving` takes these times, by size in bytes.

    The smallest size gives the latency, which a fit to the large ones would lose in their noise.
    """
    traffic, smallest = halving(nodes), min(seconds)
    per_byte = linear_regression(
        [size - smallest for size in seconds],
        [taken - seconds[smallest] for taken in seconds.values()],
        proportional=True,
    ).slope
    latency = (seconds[smallest] - smallest * per_byte) / traffic.messages
    on_the_wire = per_byte - traffic.summed / summing
    if on_the_wire <= 0:
        raise ValueError("the all-reduces took less time than their sums alone; measure again")
    return Network(latency, traffic.sent / on_the_wire, summing)
