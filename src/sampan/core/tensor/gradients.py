"""A tensor's part in autograd, and the sparse gradient of a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from sampan.core.context import TraceError, context, shared_state
from sampan.core.deferred.backward import Seed, backpropagate, holding, origin_of
from sampan.core.deferred.tape import current
from sampan.core.tensor.base import TensorBase, node_of, wrap
from sampan.core.tensor.hooks import (
    RemovableHandle,
    attach_hook,
    hooked_gradient,
    hooked_nodes,
    hooks_of,
    node_hooks,
    retaining,
)
from sampan.core.tensor.recording import recorded
from sampan.core.tensor.shaping import Format, preserve_format
from sampan.ir.autodiff import (
    Rows,
    coalesced,
    dense,
    differentiable_ancestors,
    differentiate,
    total,
)
from sampan.ir.node import Node, mode
from sampan.ir.primitives.elementwise import COPY, cast, moved
from sampan.ir.primitives.indexed import check_index
from sampan.ir.primitives.sources import constant
from sampan.ir.primitives.views import DETACH
from sampan.ir.sizes import describe

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor

# Each is called at the end of every `backward`, with the leaves that it gave gradients to.
backward_listeners: list[Callable[[Sequence[Gradients]], None]] = []


class Gradients(TensorBase):
    _grad: Tensor | RowGradient | None

    @property
    def requires_grad(self) -> bool:
        if context.trace or self._storage.is_traced:
            return self._read().requires_grad
        return self._root()._is_tracked()

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if not self.is_leaf:
            if requires_grad:
                return self
            raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
        if requires_grad and not self.dtype.is_floating_point:
            raise TypeError(f"a tensor of {self.dtype.name} cannot require a gradient")
        if context.trace:
            context.trace.before_write(self, "_is_variable", requires_grad)
        self._before_setting("_is_variable", "_base", "_former", "_cached")
        self._is_variable = requires_grad
        if requires_grad and self._base is not None:  # a leaf is its own root
            self._base = self._former = None
        self._cached = None
        return self

    @property
    def is_leaf(self) -> bool:
        self._guard("_is_variable")
        return self._is_variable or not self.requires_grad

    @property
    def grad(self) -> Tensor | RowGradient | None:
        """The gradient that `backward` has collected for a leaf."""
        if context.trace:
            context.trace.before_read(self, "_grad", carried=True)
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | RowGradient | None) -> None:
        if isinstance(grad, RowGradient):
            self._require_rows_of_mine(grad)
        elif grad is not None:
            self._require_like("grad", grad)
        self._refuse_change_from_cell()
        if context.trace:
            context.trace.before_write(self, "_grad", grad)
        # An error takes the change back, but no gradient is kept or computed just for that.
        if self._grad is not None and stored_values(self._grad)._storage.committed is None:
            self._grad = None
        if grad is not None:
            self._before_setting("_grad")
        self._grad = grad

    @property
    def grad_fn(self) -> GradFn | None:
        """None for a leaf."""
        return None if self.is_leaf else GradFn()

    def register_hook(self, hook: Callable[[Any], Any]) -> RemovableHandle:
        """Call `hook(grad)` in each backward pass. It may return a gradient to use instead."""
        self._require_hookable("register_hook")
        if self._is_variable:
            return attach_hook(self, "gradient", hook)
        node = origin_of(self._read())
        hooked_nodes.add(node)
        return attach_hook(node, "gradient", hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        """Call `hook(leaf)` each time that a backward pass has added to this leaf's `grad`."""
        self._require_hookable("register_post_accumulate_grad_hook")
        if not self._is_variable:
            raise RuntimeError(
                "register_post_accumulate_grad_hook is for leaves; use register_hook"
            )
        return attach_hook(self, "accumulated", hook)

    def retain_grad(self) -> None:
        """Collect a `grad`, as a leaf does."""
        if not self._is_variable:
            self._require_hookable("retain_grad")
            retaining[id(self)] = self

    @property
    def retains_grad(self) -> bool:
        return id(self) in retaining

    def detach(self) -> Tensor:
        """A tensor on the same memory, outside the autograd graph."""
        return self._alias(self._steps, self.shape)

    @property
    def data(self) -> Tensor:
        """`detach()`. Assigning to it moves this tensor to the memory of another.

        Earlier views, detached tensors and state dicts keep the old memory.
        """
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        dtype = node_of(values).dtype
        if self.requires_grad and not dtype.is_floating_point:
            raise TypeError(f"data: a tensor of {dtype.name} cannot require a gradient")
        if not self.is_leaf:  # its history leads to a value of this form
            self._require_like("data", values)
        self._rebind(values)

    @recorded
    def clone(self, *, memory_format: Format = preserve_format) -> Tensor:
        """A copy, through which gradients flow."""
        return wrap(COPY(self._read()), self).contiguous(memory_format)

    def detach_(self) -> Self:
        """Leave the autograd graph."""
        if self._base is not None and self.requires_grad:
            raise RuntimeError("detach_: a view cannot leave the graph in place; use detach()")
        if context.trace:
            context.trace.before_new_history(self)
        self._before_setting("_history", "_cached")
        self._history = self._cached = None
        return self.requires_grad_(False)

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Add this tensor's gradient to the `grad` of all its leaves, or only of `inputs`."""
        backward(self, gradient, retain_graph, create_graph, inputs=inputs)  # type: ignore[arg-type]

    def _require_hookable(self, name: str) -> None:
        if not self.requires_grad:
            raise RuntimeError(f"{name}: this tensor does not require a gradient")
        if context.trace or (context.scope and context.scope.is_cell):
            raise TraceError(
                f"{name} cannot be called in a static function or a scan's cell, whose Python "
                "does not run for each gradient; use a plain compiled function, or a loop"
            )

    def _require_like(self, name: str, other: TensorBase) -> None:
        if not isinstance(other, TensorBase):
            node_of(other)
        if other.shape != self.shape or other.dtype is not self.dtype:
            raise ValueError(
                f"{name}: {other.dtype.name} of shape {describe(other.shape)} does not match "
                f"the tensor's {self.dtype.name} of shape {describe(self.shape)}"
            )

    def _require_rows_of_mine(self, grad: RowGradient) -> None:
        fits = grad.shape == self.shape and grad.rows.dtype is self.dtype and grad.indices.ndim == 1
        if not fits or grad.rows.shape != grad.indices.shape + self.shape[1:]:
            raise ValueError(
                f"grad: {grad.rows.dtype.name} rows of shape {describe(grad.rows.shape)}, at "
                f"indices of shape {describe(grad.indices.shape)} in a table of shape "
                f"{describe(grad.shape)}, do not match the tensor's {self.dtype.name} "
                f"of shape {describe(self.shape)}"
            )

    def _accumulate(self, grad: Node | Rows) -> None:
        place, previous = self._storage.place, self.grad
        if previous is None and isinstance(grad, Node) and grad.place is place and grad.entry:
            current.tape.before_setting(self, "_grad")
            self._grad = wrap(grad, self)
            return
        grad = (
            Rows(*(moved(x, place) for x in grad)) if isinstance(grad, Rows) else moved(grad, place)
        )
        if isinstance(previous, RowGradient):
            grad, previous = total(self._read(), [rows_of(previous), grad]), None
        if previous is None:
            self.grad = (
                row_gradient(grad, self.shape) if isinstance(grad, Rows) else wrap(grad, self)
            )
            return
        self._require_like("grad", previous)  # `data` may have been assigned since
        if mode.grad_enabled:
            self.grad = wrap(previous._read() + dense(grad, self._read()), self)
        elif isinstance(grad, Node) and grad.entry:
            previous.add_(wrap(grad))
        else:
            previous._write(previous._read() + dense(grad, self._read()))


class GradFn:
    """What stands for the history of a tensor. The graph is not open to inspection."""

    def __repr__(self) -> str:
        return "<GradFn>"


class Anomalies:
    are_detected = False


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """`Tensor.backward`, from several tensors in one pass."""
    if context.scope and context.scope.is_cell:
        raise RuntimeError("a scan's cell cannot call backward(), which writes gradients")
    seeds = seeds_of(tensors, grad_tensors)
    is_target = None if inputs is None else _only(inputs)
    tape = current.tape
    with tape, mode.using(grad_enabled=create_graph):
        grads = gradients_of(seeds, is_target, release=not (retain_graph or create_graph))
        # Leaves may share one gradient, so all sums come before any is written in place.
        shares: dict[Gradients, list[Node | Rows]] = defaultdict(list)
        while grads:
            leaf, grad = grads.popitem()
            owner = leaf.attrs["owner"]()
            if owner is not None and owner._is_variable:
                shares[owner].append(grad)
        totals = {
            owner: own[0] if len(own) == 1 else total(owner._read(), own)
            for owner, own in shares.items()
        }
        shares.clear()
        for owner in totals if context.trace else ():
            owner._guard("_attached_hooks")
        watched = [x for x in totals if x._attached_hooks or Anomalies.are_detected]
        for owner in watched:
            with holding(tape, totals):  # a hook may read a value
                totals[owner] = leaf_gradient(owner, totals[owner])
        leaves = list(totals)
        with shared_state:
            for owner in leaves:
                owner._accumulate(totals.pop(owner))
        for owner in watched:
            for hook in hooks_of(owner, "accumulated"):
                hook.function(owner)
        if not (context.trace or create_graph):
            tape.after_backward(is_last=not retain_graph)
    for listener in backward_listeners:
        listener(leaves)


def leaf_gradient(leaf: TensorBase, grad: Node | Rows) -> Node | Rows:
    """All of a leaf's gradient in one pass, after its hooks, which make a sparse one dense."""
    leaf._guard("_attached_hooks")
    if hooks_of(leaf, "gradient"):
        grad = hooked_gradient(leaf, dense(grad, node_of(leaf)))
    if (
        Anomalies.are_detected
        and wrap(COPY(grad.values if isinstance(grad, Rows) else grad)).isnan().any()
    ):
        raise RuntimeError(
            f"backward gave NaN in the gradient of a leaf of shape {describe(leaf.shape)}; "
            "register_hook on the values computed from it shows where that starts"
        )
    return grad


def _only(inputs: Tensor | Sequence[Tensor]) -> Callable[[Node], bool]:
    """Whether a node is a version of one of these leaves."""
    leaves: Any = [inputs] if isinstance(inputs, TensorBase) else list(inputs)
    if not leaves or not all(x._is_variable for x in leaves):
        raise RuntimeError(
            "backward: inputs must be leaves that require gradients; for others, use autograd.grad"
        )
    ids = set(map(id, leaves))
    return lambda node: node.op is DETACH and id((node.attrs.get("owner") or object)()) in ids


def seeds_of(
    outputs: Tensor | Sequence[Tensor], gradients: Tensor | Sequence[Tensor | None] | None
) -> list[Seed]:
    several: Any = [outputs] if isinstance(outputs, TensorBase) else outputs
    given: Any = gradients
    if given is None or isinstance(given, TensorBase):
        given = [given] * len(several)
    return [seed(*pair) for pair in zip(several, given, strict=True)]


def seed(output: TensorBase, gradient: TensorBase | None) -> Seed:
    """The node that a backward pass starts from, and its gradient."""
    node = node_of(output)
    if not node.requires_grad:
        raise RuntimeError(
            "backward: this tensor does not depend on any that requires a gradient (results of "
            "no_grad blocks are detached, and so are those of a compiled backward pass)"
        )
    if gradient is None:
        if output.numel() != 1:
            raise ValueError(
                f"backward: shape {describe(node.shape)} is not a single value; "
                "reduce it, or pass its gradient"
            )
        return node, None
    if gradient.shape != output.shape:
        raise ValueError(
            f"backward: the gradient has shape {describe(gradient.shape)}, "
            f"but the tensor has {describe(output.shape)}"
        )
    return node, moved(cast(node_of(gradient), node.dtype), node.place)


def gradients_of(
    seeds: Sequence[Seed], is_target: Callable[[Node], bool] | None, release: bool, since: int = 0
) -> dict[Node, Node | Rows]:
    """Those of the targets that a backward pass reaches, which by default are all the leaves."""
    if not mode.symbolic:
        hooks = node_hooks() if hooked_nodes or retaining else None
        return backpropagate(current.tape, seeds, is_target, release, hooks, since)
    nodes = differentiable_ancestors(output for output, _ in seeds)
    targets = list(filter(is_target or (lambda node: node.op is DETACH), nodes))
    if is_target is None and any(leaf.attrs["owner"] is None for leaf in targets):
        raise TraceError(
            "backward reached a tensor that was computed outside the static function; "
            "compute it inside, or detach() it"
        )
    pairs = [(x, moved(x.like(1), x.place) if grad is None else grad) for x, grad in seeds]
    return differentiate(pairs, targets, release)


def accumulate(leaf: Gradients, grad: Node | Rows) -> None:
    """Add to the `grad` of a leaf, as a backward pass does."""
    leaf._accumulate(grad)


@dataclass(frozen=True, eq=False)
class RowGradient:
    """The `grad` of an embedding with `sparse=True`: one of `rows` for each lookup.

    `indices` are sorted. Where one repeats, its last row holds the sum and the others are zero,
    so `rows` has the norm of the whole gradient, and can be scaled or clamped in its place.
    """

    indices: Tensor  # (lookups,)
    rows: Tensor  # (lookups, width)
    shape: tuple[int, ...]  # of the table

    def to_dense(self) -> Tensor:
        return wrap(dense(rows_of(self), constant(0, self.shape, self.rows.dtype)))


def row_gradient(grad: Rows, shape: tuple[int, ...]) -> RowGradient:
    return RowGradient(*_coalesced(*map(wrap, grad)), shape)


@recorded
def _coalesced(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    indices_node, rows_node = coalesced(Rows(node_of(indices), node_of(rows)))
    return wrap(indices_node), wrap(rows_node)


def rows_of(grad: RowGradient) -> Rows:
    indices = check_index(node_of(grad.indices), grad.shape[0], "a sparse gradient's index")
    return Rows(indices, node_of(grad.rows))


def stored_values(grad: Tensor | RowGradient) -> Tensor:
    """The elements of a gradient that may be other than zero, to measure or change in place."""
    return grad.rows if isinstance(grad, RowGradient) else grad
