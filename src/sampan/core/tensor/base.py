"""What a tensor is: a view of a storage, with a place in the autograd graph."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from sampan.core.context import TraceError, context
from sampan.core.device import Device
from sampan.core.promotion import Value, axis_of, floating
from sampan.core.storage import Storage, View, exclusive, overwritten, viewed
from sampan.ir import dtypes, sizes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array, Node, Primitive, mode
from sampan.ir.placement import Contents
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import cast
from sampan.ir.primitives.indexed import scatter
from sampan.ir.primitives.sources import literal
from sampan.ir.sizes import Size

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor
    from sampan.core.tensor.sparse import RowGradient


class TensorBase:
    """The state of a tensor. The other modules of this package each add a family of methods."""

    _public: ClassVar[type[Tensor]]  # the class of every result

    _storage: Storage
    _steps: tuple[View, ...] = ()  # from the storage to this tensor
    _base: TensorBase | None = None  # the tensor that a view's gradient flows to
    _history: Node | None = None  # how a tensor that needs a gradient was computed
    _is_variable = False  # a leaf that collects gradients in `grad`
    _grad: Tensor | RowGradient | None = None
    _cached: tuple[Node, Node] | None = None  # a version of the storage, and this tensor's node

    shape: tuple[int, ...]  # while tracing, some of these may be symbolic
    dtype: DType

    def _start(self, storage: Storage, shape: sizes.Shape, dtype: DType) -> Self:
        self._storage = storage
        self.shape = shape  # type: ignore[assignment]
        self.dtype = dtype
        if context.trace:
            context.trace.adopt(self)
        return self

    def _read(self) -> Node:
        data = self._storage.read()
        if self._cached is None or self._cached[0] is not data:
            with mode.using(grad_enabled=True):
                self._cached = data, self._derive(data)
        return self._cached[1]

    def _real(self) -> Node:
        return cast(self._read(), floating(self.dtype))

    def _derive(self, data: Node) -> Node:
        self._guard("_storage", "_is_variable")
        if self._base is not None:
            return viewed(self._base._read(), self._steps[len(self._base._steps) :])
        node = viewed(data, self._steps)
        if self._history is None:
            return variable(node, self) if self._is_variable else node
        if context.trace and self._history.value is not None:
            return variable(node, None)
        return views.ATTACH(node, self._history)

    def _guard(self, *names: str) -> None:
        """Tell a trace that it relies on these attributes of a tensor that outlives it."""
        if context.trace and not self._storage.is_traced:
            for name in names:
                context.trace.before_read(self, name)

    def _refuse_change_from_cell(self) -> None:
        if context.scope and context.scope.is_cell and self._storage.scope is not context.scope:
            raise RuntimeError(
                "a scan's cell cannot write to a tensor from outside it; "
                "carry the value in the state instead"
            )

    def _require_writable(self) -> None:
        self._refuse_change_from_cell()
        if any(step.op is views.EXPAND for step in self._steps):
            raise RuntimeError("cannot write to an expanded tensor, whose elements share memory")

    def _write(self, value: Node) -> None:
        """Overwrite this tensor with a node of its shape and dtype."""
        self._require_writable()
        root = self if self._base is None else self._base
        previous = root._read()
        if mode.grad_enabled and (value.requires_grad or previous.requires_grad):
            if root._is_variable:
                raise RuntimeError(
                    "cannot change a leaf that requires a gradient in place; "
                    "do so under `with sampan.no_grad():`"
                )
            history = overwritten(previous, self._steps[len(root._steps) :], value)
            if context.trace:
                context.trace.before_new_history(root)
            root._history = history if history.requires_grad else None
        self._storage.write(self._steps, value)

    def _write_rows(self, indices: Node, rows: Node) -> None:
        """Overwrite the rows at checked `indices`. Of repeated ones, the last counts."""
        old = self._read()
        is_recorded = mode.grad_enabled and (old.requires_grad or rows.requires_grad)
        if context.trace or is_recorded or old.place or indices.place or rows.place:
            self._write(scatter(old, indices, rows, add=False))
        else:  # without the copy of the whole table that evaluating a scatter makes
            self._require_writable()
            self._storage.write_rows(self._steps, indices.value, rows.value)

    def _view(self, op: Primitive, **attrs: Any) -> Tensor:
        node = op(self._read(), **attrs)
        view = self._alias((*self._steps, View(op, attrs)), node.shape)
        if mode.grad_enabled:
            view._base = self if self._base is None else self._base
        view._cached = self._storage.read(), node
        return view

    def _alias(self, steps: tuple[View, ...], shape: sizes.Shape) -> Tensor:
        self._guard("_storage")
        alias = object.__new__(self._public)._start(self._storage, shape, self.dtype)
        alias._steps = steps
        return alias

    def _array(self, reason: str) -> Array:
        """The value on the host: on the CPU, not a copy. `reason` names what the user did."""
        if context.trace:
            raise TraceError(
                f"{reason} needs a tensor's value, which is unknown while a function is being "
                "compiled; return the tensor and read it outside, or choose with sampan.where"
            )
        is_whole = self._storage.array is not None and not self._steps
        return np.asarray(self._storage.array if is_whole else self._read().value)

    @property
    def device(self) -> Device:
        self._guard("_storage")
        return Device._at(self._storage.place)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[axis_of("size", dim, self.ndim)]

    def numel(self) -> int:
        """The number of elements."""
        return sizes.numel(self.shape)  # type: ignore[return-value]

    nelement = numel

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without dimensions has no len()")
        return self.shape[0]


def variable(node: Node, owner: TensorBase | None) -> Node:
    """A leaf of the autograd graph. Without an owner, it marks where a trace's reach ends."""
    leaf = views.DETACH(node, owner=None if owner is None else weakref.ref(owner))
    leaf.requires_grad = True
    return leaf


def wrap(node: Node) -> Tensor:
    """A new tensor that holds `node` and shares memory with no other."""
    return adopt_node(exclusive(node))


def adopt_node(node: Node) -> Tensor:
    data = views.detach(node)
    storage = Storage(data, node.value)
    tensor = object.__new__(TensorBase._public)._start(storage, node.shape, node.dtype)
    tensor._history = node if node.requires_grad else None
    tensor._cached = data, node
    return tensor


def adopt_array(array: Contents, dtype: DType) -> Tensor:
    """An eager tensor on `array` itself, which must be writable and in C order."""
    return object.__new__(TensorBase._public)._start(Storage(None, array), array.shape, dtype)


def to_array(data: Any, dtype: DType | None) -> Array:
    """A fresh array in C order. Python floats become float32, as in PyTorch."""
    array = np.array(data, None if dtype is None else dtype.numpy, order="C")
    if array.dtype.kind == "O":  # a traced shape may hold symbolic sizes
        items = [int(item) if isinstance(item, Size) else item for item in array.flat]
        array = np.array(items).reshape(array.shape)
    if dtype is None and array.dtype == np.float64 and not hasattr(data, "__array__"):
        return array.astype(np.float32)
    return array.astype(dtypes.from_numpy(array.dtype).numpy, copy=False)


def operand(value: Any) -> Value:
    """A tensor, array or number as the front end takes it."""
    if isinstance(value, TensorBase):
        return value._read()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | Size):
        return value
    if isinstance(value, np.ndarray):
        return literal(to_array(value, None))
    raise TypeError(f"expected a tensor or a number, not {type(value).__name__}")


def node_of(tensor: TensorBase) -> Node:
    if not isinstance(tensor, TensorBase):
        raise TypeError(
            f"expected a tensor, not {type(tensor).__name__}; convert it with sampan.tensor()"
        )
    return tensor._read()
