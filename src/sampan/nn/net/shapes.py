"""Shapes of a network's values, found by tracing each layer, so that none needs a shape rule.

A layer is traced twice, with different sizes on the open axes. What differs in the results is open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from sampan.core.tensor import Tensor
from sampan.core.trace import dry_run, symbolic_tensor
from sampan.ir.dtypes import DType
from sampan.nn.module import Module
from sampan.nn.net.description import Input
from sampan.nn.net.interface import Shape, named_axes

# Trial sizes are multiples of this, so that they can be halved again and again, and start at seven
# times it, which is long enough for any window and unlike the usual fixed sizes.
_UNIT, _FIRST_MULTIPLE = 64, 7


class Form(NamedTuple):
    """All that is known of a value before there is data."""

    shapes: tuple[tuple[int, ...], ...]  # one for each trial
    dtype: DType


class Trials:
    def __init__(self, inputs: Iterable[Input]) -> None:
        names = dict.fromkeys(axis for x in inputs for axis in x.shape if isinstance(axis, str))
        self._sizes = {
            name: (_UNIT * multiple, 2 * _UNIT * multiple)
            for multiple, name in enumerate(names, _FIRST_MULTIPLE)
        }

    def form_of(self, declared: Input) -> Form:
        shapes = (
            tuple(self._sizes[n][trial] if isinstance(n, str) else n for n in declared.shape)
            for trial in (0, 1)
        )
        return Form(tuple(shapes), declared.dtype)

    def shape_of(self, form: Form) -> Shape:
        return named_axes(form.shapes[0], form.shapes[1], self._sizes) or ()

    def explain(self) -> str:
        """The end of a message in which trial sizes may appear."""
        tried = ", ".join(f"{name} = {a} or {b}" for name, (a, b) in self._sizes.items())
        return f" (tried with {tried})" if tried else ""


def trace_forms(
    module: Module, call: Callable[[list[Tensor]], list[Tensor]], forms: Sequence[Form]
) -> list[Form]:
    """The forms of what `call`, which runs `module`, gives. Nothing is computed or changed."""

    def trial(number: int) -> list[Tensor]:
        with dry_run():
            module.eval()  # undone with the trace; training may refuse a batch of one
            return call([symbolic_tensor(x.shapes[number], x.dtype) for x in forms])

    first, second = trial(0), trial(1)
    if [x.ndim for x in first] != [x.ndim for x in second]:
        raise ValueError("its number of results, or of their axes, depends on an open axis")
    return [Form((x.shape, y.shape), x.dtype) for x, y in zip(first, second, strict=True)]
