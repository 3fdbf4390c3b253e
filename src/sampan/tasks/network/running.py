"""Running a network on examples: in batches and compiled, as far as its graph allows."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.context import TraceError
from sampan.core.jit.compile import compile as compile_function
from sampan.core.tensor.creation import tensor
from sampan.ir.node import Array
from sampan.tasks.example import MAX_MADE_UP
from sampan.tasks.network.ports import Ports
from sampan.tasks.network.prepared import Prepared
from sampan.tasks.network.settings import how_to_scale
from sampan.training.state import mode

Outputs: TypeAlias = dict[str, Array]  # of one example, by name

_ELEMENTS_A_BATCH = 3 << 19  # ten colour images of 224 x 224
_LARGEST_BATCH = 100
MAX_COPIES = 1 << 16  # that fill a fixed batch
_SAME_ANSWER = 1e-3  # of an output's peak; sums in another order differ by far less
_SAME_SUMS = 1e-5  # likewise, for a batch of the same size
_EXTREME = 16


class Sample(NamedTuple):
    """One example: an array for each input, without the batch's axis if the network has one."""

    name: str
    arrays: tuple[Array, ...]
    is_frame: bool = False  # and so pixels, which are yet to become numbers

    def form(self) -> object:
        return self.is_frame, [(x.shape, x.dtype) for x in self.arrays]

    def is_like(self, other: Sample) -> bool:
        return all(map(np.array_equal, self.arrays, other.arrays))


class Runner:
    def __init__(
        self, network: Prepared, ports: Ports, is_batched: bool, unknown: Sequence[str]
    ) -> None:
        self._network = network
        self._unknown = unknown
        self._is_batched = is_batched
        self._rows = ports.fixed_batch() if is_batched else None
        self._declared_with_rows = set(filter(ports.declares_batch, network.outputs))
        self._compiled = compile_function(network.forward, static=True)  # a graph is fixed
        self._can_compile = getattr(network.body, "can_compile", True)
        # Whether a batch gives each example what it would get alone; None until one has shown it
        self._may_share: bool | None = None if is_batched else False

    def outputs(self, samples: Iterable[Sample]) -> Iterator[Outputs]:
        """In order. Neighbours of one shape run together."""
        group: list[Sample] = []
        for sample in samples:
            if sample.is_frame and self._unknown:
                raise ValueError(how_to_scale(self._unknown))
            if group and (len(group) >= self._room(sample) or sample.form() != group[0].form()):
                yield from self._of_group(group)
                group = []
            group.append(sample)
        yield from self._of_group(group) if group else ()

    def _room(self, sample: Sample) -> int:
        elements = sum(x.size for x in sample.arrays) or 1
        return self._rows or min(_ELEMENTS_A_BATCH // elements, _LARGEST_BATCH)

    def _of_group(self, group: list[Sample]) -> list[Outputs]:
        if len(group) > 1 and self._may_share is not False:
            try:
                together = self._together(group)
            except ValueError:  # which is the fault of one example, or of a graph made for one
                each = [self.alone(sample) for sample in group]
                self._may_share = False
                return each
            if self._may_share is None:
                self._may_share = self._are_independent(group, together) if together else False
            if self._may_share is not False and together:
                return together
        return [self.alone(sample) for sample in group]

    def _together(self, group: list[Sample]) -> list[Outputs]:
        """Nothing, if an output does not have a row for each example."""
        rows = self._rows or len(group)
        values = self._run(_filled(group, rows))
        if not self._have_rows(values, rows):
            return []
        return [{name: x[row, ...] for name, x in values.items()} for row in range(len(group))]

    def alone(self, sample: Sample, eagerly: bool = False) -> Outputs:
        rows = self._rows or 1
        values = self._run(_filled([sample], rows), eagerly)
        if self._is_batched and self._have_rows(values, rows):
            return {name: x[0, ...] for name, x in values.items()}
        return values

    def _have_rows(self, values: Outputs, rows: int) -> bool:
        """Where sizes depend on the data, one may equal the batch's by chance."""
        is_sure = self._can_compile or self._declared_with_rows.issuperset(values)
        return is_sure and all(x.shape[:1] == (rows,) for x in values.values())

    def _are_independent(self, group: list[Sample], together: list[Outputs]) -> bool | None:
        """Copies of one example cannot show that, so two that differ are tried alone."""
        unlike = (n for n in reversed(range(len(group))) if not group[n].is_like(group[0]))
        tried = {0, next(unlike, 0)}
        if all(_are_close(self.alone(group[n], True), together[n], _SAME_ANSWER) for n in tried):
            if len(tried) == 1:
                return None
            if all(_are_close(x, together[0], _SAME_SUMS) for x in self._among_extremes(group)):
                return True
        warnings.warn(
            "the network's outputs depend on the other rows of a batch, so each example runs "
            "alone; if the first axis does not count examples, set batched=false",
            stacklevel=2,
        )
        return False

    def _among_extremes(self, group: list[Sample]) -> Iterator[Outputs]:
        """The first example's answers, beside rows that would move a mean or an extreme."""
        first = group[0]
        for factor in (_EXTREME, -_EXTREME):
            arrays = tuple(_extreme(x, factor, first.is_frame) for x in first.arrays)
            with contextlib.suppress(ValueError):  # a network may refuse such numbers
                others = [first._replace(arrays=arrays)] * (len(group) - 1)
                yield from self._together([first, *others])[:1]

    @no_grad()
    def _run(self, group: list[Sample], eagerly: bool = False) -> Outputs:
        first = group[0]
        arrays = first.arrays
        if self._is_batched or first.is_frame:
            arrays = tuple(map(np.stack, zip(*(sample.arrays for sample in group), strict=True)))
        inputs = tuple(map(tensor, arrays))
        try:
            with mode(self._network, training=False):
                if eagerly or not self._can_compile:
                    values = self._network(*inputs, are_frames=first.is_frame)
                else:
                    try:
                        values = self._compiled(*inputs, are_frames=first.is_frame)
                    except TraceError:  # a size or a branch depends on the data
                        values = self._network(*inputs, are_frames=first.is_frame)
                        self._can_compile = False
        except (ValueError, IndexError) as error:
            reasons = "; ".join([str(error), *getattr(error, "__notes__", ())])
            raise ValueError(f"{first.name}: {reasons}") from error
        return {name: x.numpy() for name, x in zip(self._network.outputs, values, strict=True)}


def _filled(group: list[Sample], rows: int) -> list[Sample]:
    """With copies of the last."""
    copies, last = rows - len(group), group[-1]
    if copies > MAX_COPIES or copies * sum(x.size for x in last.arrays) > MAX_MADE_UP:
        raise ValueError(f"the network's fixed batch of {rows:,} is too large to fill with copies")
    return group + [last] * copies


def _extreme(array: Array, factor: int, is_frame: bool) -> Array:
    """Integers stay as they are, since they may be indices."""
    if is_frame:
        return np.full_like(array, 255 if factor > 0 else 0)
    with np.errstate(all="ignore"):
        return (
            array
            if array.dtype.kind in "biu"
            else np.asarray((abs(array) + 1) * factor, array.dtype)
        )


def _are_close(alone: Outputs, in_batch: Outputs, share: float) -> bool:
    for name, x in alone.items():
        first, second = x.astype(np.float64), in_batch[name].astype(np.float64)
        slack = share * np.abs(first[np.isfinite(first)]).max(initial=0) + 1e-6
        if first.shape != second.shape or not np.allclose(first, second, 0, slack, equal_nan=True):
            return False
    return True
