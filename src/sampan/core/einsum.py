"""Einstein summation, as matrix products from left to right."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sampan.core.operations import broadcast_shape, result_dtype
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.core.tensor.creation import arange
from sampan.core.tensor.decorators import widened
from sampan.core.tensor.recording import recorded
from sampan.ir.sizes import Dim, describe, numel

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@recorded
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Multiply `operands`, whose dimensions `equation` names, and sum those that its result lacks.

    `einsum("bij,bjk->bik", a, b)` is `a @ b`. Without "->", the result has the letters that occur
    once, in alphabetical order. "..." stands for any other dimensions.
    """
    if len(operands) == 1 and isinstance(operands[0], Sequence):
        operands = tuple(operands[0])
    return contract(equation, operands, lambda shape: None)


def contract(
    equation: str, operands: Sequence[Tensor], check: Callable[[Sequence[Dim]], None]
) -> Tensor:
    """`einsum`, which shows `check` the shape of each factor and product before making it."""
    inputs, output = _parse(equation, [node_of(x).ndim for x in operands])
    dtype = result_dtype([node_of(x) for x in operands])
    factors = [x.to(dtype) for x in operands]
    # One product rounds only its result. Any further step could overflow 16 bits on the way.
    if len(inputs) > 2 or (len(inputs) == 2 and ({*inputs[0]} ^ {*inputs[1]}) - {*output}):
        factors = list(map(widened, factors))
    terms = [term.diagonal() for term in map(_Term, factors, inputs)]
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.values.shape, strict=True):
            [sizes[label]] = broadcast_shape(f"einsum: {label}", [(sizes.get(label, 1),), (size,)])
    for term in terms:
        check([sizes[label] for label in term.labels])
    product, *rest = (term.expanded(sizes) for term in terms)
    while rest:
        factor = rest.pop(0)
        kept = {*output, *(label for term in rest for label in term.labels)}
        check([sizes[label] for label in kept & {*product.labels, *factor.labels}])
        product = product.times(factor, kept)
    result = product.summed_to(output).arranged(*([label] for label in output))
    return result.to(dtype) if dtype.is_half else result


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Those of "..." count from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ValueError(f"einsum: {equation!r} names {len(texts)} operands, not {len(ranks)}")

    def labels_of(text: str, spare: int) -> list[str]:
        if not (match := _TERM.fullmatch(text)):
            raise ValueError(f"einsum: {text!r} must be letters, with at most one '...'")
        unnamed = [f"...{n}" for n in range(-spare, 0)] if match[2] else []
        return [*match[1], *unnamed, *match[3]]

    spares = [rank - len(labels_of(text, 0)) for text, rank in zip(texts, ranks, strict=True)]
    inputs = list(map(labels_of, texts, spares))
    for text, labels, rank in zip(texts, inputs, ranks, strict=True):
        if len(labels) != rank:
            raise ValueError(f"einsum: {text!r} does not fit an operand of {rank} dimensions")
    if not arrow:
        right = "..." + "".join(sorted(n for n in set(left) - set(",.") if left.count(n) == 1))
    output = labels_of(right, max(spares))
    if len(set(output)) < len(output) or not set(output) <= set().union(*inputs):
        raise ValueError(f"einsum: the result {right!r} must use letters of the operands, once")
    return inputs, output


class _Term(NamedTuple):
    """A tensor with a label for each dimension."""

    values: Tensor
    labels: list[str]

    def diagonal(self) -> _Term:
        """This with each label once."""
        for first, label in enumerate(self.labels):
            if label in self.labels[first + 1 :]:
                pair = first, self.labels.index(label, first + 1)
                others = [axis for axis in range(len(self.labels)) if axis not in pair]
                square = self.values.permute(*pair, *others)
                if square.shape[0] != square.shape[1]:
                    shape = describe(self.values.shape)
                    raise ValueError(f"einsum: {label} names two sizes of shape {shape}")
                size = square.shape[0]
                pairs = square.view(size * size, *square.shape[2:])
                # A view can be written to, but its step would fix a size that is still open.
                rows = (
                    pairs[:: size + 1]
                    if isinstance(size, int)
                    else pairs[arange(size) * (size + 1)]
                )
                labels = [label, *(self.labels[axis] for axis in others)]
                return _Term(rows, labels).diagonal()
        return self

    def expanded(self, sizes: dict[str, Dim]) -> _Term:
        shape = [sizes[label] for label in self.labels]
        return _Term(self.values.expand(shape), self.labels)  # type: ignore[arg-type]

    def summed_to(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        values = self.values.sum(axes) if axes else self.values
        return _Term(values, [label for label in self.labels if label in kept])

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.values.shape[self.labels.index(label)] for label in labels]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """The values with one dimension for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        shape = [numel(self.sizes(group)) for group in groups]
        return self.values.permute(order).view(shape)  # type: ignore[arg-type]

    def times(self, other: _Term, kept: Collection[str]) -> _Term:
        left, right = self.summed_to({*kept, *other.labels}), other.summed_to({*kept, *self.labels})
        shared = [label for label in left.labels if label in right.labels]
        batch, depth = [n for n in shared if n in kept], [n for n in shared if n not in kept]
        rows, columns = ([n for n in x.labels if n not in shared] for x in (left, right))
        a, b = left.arranged(batch, rows, depth), right.arranged(batch, depth, columns)
        product = a @ b if depth else a * b
        shape = left.sizes(batch + rows) + right.sizes(columns)
        return _Term(product.reshape(shape), batch + rows + columns)
