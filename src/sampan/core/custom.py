"""`Function`: an operation with a backward pass that its author writes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from sampan.core.context import Scope, context
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.trees import flatten, unflatten
from sampan.ir import dtypes
from sampan.ir.node import Node, mode
from sampan.ir.primitives.elementwise import COPY, cast
from sampan.ir.primitives.sources import constant
from sampan.ir.primitives.views import CUSTOM, detach
from sampan.ir.sizes import describe


class FunctionCtx:
    """What `forward` hands to `backward`. `forward` may set any other attribute on it."""

    saved_tensors: tuple[Any, ...] = ()
    needs_input_grad: tuple[bool, ...]  # for each argument of `forward`

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


class Function:
    """Subclass it with a static `forward` and `backward`, and call `apply`.

    Both are written with tensor operations, so they are compiled and fused like any other code.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """The result, or a tuple of them. No gradients are recorded here."""
        raise NotImplementedError("a Function needs a static method forward(ctx, *args)")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """A gradient or None for each argument of `forward`, from one for each of its results."""
        raise NotImplementedError("a Function needs a static method backward(ctx, *grad_outputs)")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        for position, x in enumerate(args):
            if not isinstance(x, Tensor) and any(each.requires_grad for each in flatten(x)[0]):
                raise TypeError(
                    f"{cls.__name__}: a tensor inside argument {position} would get no gradient; "
                    "pass it as an argument of its own"
                )
        ctx = FunctionCtx()
        needs = ctx.needs_input_grad = tuple(
            isinstance(x, Tensor) and x.requires_grad for x in args
        )
        inputs = {position: node_of(x) for position, x in enumerate(args) if needs[position]}
        with mode.using(grad_enabled=False):
            result = cls.forward(ctx, *args)
        if any(node.memory.overwritten for node in inputs.values()):
            raise RuntimeError(
                f"{cls.__name__}.forward wrote to an argument that needs a gradient; clone() it"
            )
        inputs = {position: node_of(args[position]) for position in inputs}  # it may have read them
        results = list(result) if isinstance(result, tuple) else [result]
        if any(flatten(y)[0] for y in results if not isinstance(y, Tensor)):
            raise TypeError(f"{cls.__name__}.forward must return a tensor, or a flat tuple of them")
        if not (inputs and mode.grad_enabled):
            results = [y.detach() if isinstance(y, Tensor) else y for y in results]
        else:
            results = _Call(cls, len(args), tuple(inputs)).record(inputs, ctx, results)
        return tuple(results) if isinstance(result, tuple) else results[0]


class _Call:
    """One application of a `Function`, and the gradient rule of its node.

    That node is a junction. Its inputs are a dummy value, the arguments that need gradients, the
    results and the saved tensors; each result's gradient flows to it under the result's position.
    This object holds positions and no nodes, so it serves every copy of the junction.
    """

    def __init__(self, function: type[Function], arguments: int, needing: tuple[int, ...]) -> None:
        self._function = function
        self._arguments = arguments
        self._needing = needing
        self._in_cell = bool(context.scope and context.scope.is_cell)

    def record(self, inputs: dict[int, Node], ctx: FunctionCtx, results: list[Any]) -> list[Any]:
        """`results`, made to depend on `inputs` through the function's `backward`."""
        tensors = {position: y for position, y in enumerate(results) if isinstance(y, Tensor)}
        saved, self._structure = flatten(vars(ctx))
        self._results, self._tensors = len(results), tuple(tensors)
        # A second derivative flows through a saved result as it does through the result itself.
        positions = {id(y): n for n, y in tensors.items() if node_of(y) not in inputs.values()}
        self._saved_results = [positions.get(id(x)) for x in saved]
        values = [detach(node_of(y)) for y in tensors.values()]
        outputs = self._outputs([*inputs.values(), *values, *map(node_of, saved)])
        return [wrap(outputs[n]) if n in outputs else y for n, y in enumerate(results)]

    def __call__(self, node: Node, grads: dict[int, Node], wanted: Sequence[bool]) -> list[Any]:
        inputs, values, saved = self._split(node.inputs[1:])
        if mode.grad_enabled:
            outputs = self._outputs(node.inputs[1:])
            saved = [
                x if n is None else outputs[n]
                for x, n in zip(saved, self._saved_results, strict=True)
            ]
        # A traced cell's backward pass runs once for all steps, so it too may not write outside.
        with context.inside(Scope(is_cell=True), context.trace) if self._in_cell else nullcontext():
            # `backward` gets copies, which it may change. Copying an overwritten value raises.
            ctx = FunctionCtx()
            vars(ctx).update(unflatten(self._structure, [wrap(COPY(x)) for x in saved]))
            grad_outputs = [
                wrap(COPY(grads.get(n) or values[n].like(0))) if n in values else None
                for n in range(self._results)
            ]
            with mode.using(in_backward=False):
                shares = self._checked(self._function.backward(ctx, *grad_outputs), inputs)
        return [None, *shares, *[None] * (len(values) + len(saved))]

    def _split(
        self, operands: Sequence[Node]
    ) -> tuple[Sequence[Node], dict[int, Node], list[Node]]:
        first, second = len(self._needing), len(self._needing) + len(self._tensors)
        values = dict(zip(self._tensors, operands[first:second], strict=True))
        return operands[:first], values, list(operands[second:])

    def _outputs(self, operands: Sequence[Node]) -> dict[int, Node]:
        junction = CUSTOM(constant(0, (), dtypes.float32), *operands, rule=self)
        values = self._split(operands)[1]
        return {n: CUSTOM(y, junction, rule=_to_junction, position=n) for n, y in values.items()}

    def _checked(self, returned: Any, inputs: Sequence[Node]) -> list[Node | None]:
        name = f"{self._function.__name__}.backward"
        grads = list(returned) if isinstance(returned, tuple | list) else [returned]
        # As in PyTorch, there may be a None for each optional argument that was left out.
        if len(grads) < self._arguments or any(x is not None for x in grads[self._arguments :]):
            raise RuntimeError(
                f"{name} returned {len(grads)} gradients for {self._arguments} arguments; "
                "return None for each that has none"
            )
        shares: list[Node | None] = []
        for position, x in zip(self._needing, inputs, strict=True):
            grad = None if grads[position] is None else node_of(grads[position])
            if grad is not None and grad.shape != x.shape:
                raise RuntimeError(
                    f"{name} returned a gradient of shape {describe(grad.shape)} for argument "
                    f"{position}, which has shape {describe(x.shape)}"
                )
            shares.append(None if grad is None else cast(grad, x.dtype))
        return shares


def _to_junction(node: Node, grad: Node, wanted: Sequence[bool]) -> list[Any]:
    return [None, {node.attrs["position"]: grad}]
