"""The record of one run of a function on symbolic tensors: what it read, and what it changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from sampan.core.autograd import no_grad
from sampan.core.context import Scope, TraceError, TraceHooks, Watched, context
from sampan.core.jit.guards import MISSING, Guard, attribute, attribute_guard
from sampan.core.storage import Storage, View
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import REBOUND, TensorBase, adopt_node, variable
from sampan.core.trees import Structure, flatten, unflatten
from sampan.ir.dtypes import DType, from_numpy
from sampan.ir.external import chained
from sampan.ir.node import Node, Place
from sampan.ir.primitives.sources import placeholder
from sampan.ir.sizes import Assumptions, Dim, Symbol

# What a trace fixes about a tensor that is passed in, apart from its sizes
Signature: TypeAlias = tuple[DType, Place, int, bool, bool]


class Slot:
    """An attribute of an object that outlives a call, or of the call's nth tensor."""

    def __init__(self, owner: object, name: str, position: int | None) -> None:
        self.owner = owner if position is None else None
        self.name = name
        self.position = position
        self.key = (id(owner) if position is None else position, name)

    def get(self, tensors: Sequence[Tensor]) -> Any:
        return attribute(self._find(tensors), self.name)

    def set(self, tensors: Sequence[Tensor], value: Any) -> None:
        owner = self._find(tensors)
        if value is MISSING:
            attribute(owner, "__dict__").pop(self.name, None)
        else:
            object.__setattr__(owner, self.name, value)
        if self.name != "_grad" and isinstance(owner, Tensor):
            owner._cached = None

    def _find(self, tensors: Sequence[Tensor]) -> object:
        return self.owner if self.position is None else tensors[self.position]


class DataSlot(Slot):
    """The memory of a tensor, which assigning to its `data` replaces."""

    def get(self, tensors: Sequence[Tensor]) -> Any:
        owner: Any = self._find(tensors)
        return owner.detach()

    def set(self, tensors: Sequence[Tensor], value: Any) -> None:
        owner: Any = self._find(tensors)
        owner._rebind(value)


class Holder(NamedTuple):
    """A tensor that outlives the trace, and its way from its storage when the trace began."""

    tensor: Tensor
    steps: tuple[View, ...]


def signature_of(tensor: Tensor) -> Signature:
    place, ndim = tensor._storage.place, len(tensor.shape)
    return tensor.dtype, place, ndim, tensor._is_variable, _has_history(tensor)


def _has_history(tensor: TensorBase) -> bool:
    if tensor._base is None:
        return tensor._history is not None
    base = tensor._root()
    return base._history is not None or base._is_variable


class TraceHistory:
    """What the earlier traces of one function have shown, for the next to take into account."""

    def __init__(self) -> None:
        self.sizes: dict[Any, set[int]] = {}  # those seen on each axis of each tensor passed in
        self.assigned: set[Any] = set()  # the keys of the slots that the function sets
        self.rebindings: dict[Any, int] = {}  # of each tensor, when a trace first read it

    def has_moved(self, tensor: Tensor) -> bool:
        """Whether `data` has been assigned since an earlier trace, and so may be again."""
        key = id(tensor), tensor.dtype, tensor._storage.place  # a conversion is not a habit
        return self.rebindings.setdefault(key, tensor._rebindings) != tensor._rebindings


class Trace(TraceHooks):
    """Tensors reach a trace in two ways. Arguments, gradients and attributes that the function
    both reads and sets are *passed in*: any tensor of that form will do. All others are *captured*,
    though the memory of one whose `data` keeps being assigned is passed in too.
    """

    def __init__(self, history: TraceHistory) -> None:
        super().__init__()
        Watched.report_reads()
        self.history = history
        self.scope = Scope(is_cell=False)
        self.assumptions = Assumptions()
        self.proxies: list[Tensor] = []  # stand-ins for the tensors passed in
        self.passed: list[Storage] = []  # those that the proxies began with
        self.signatures: list[Signature] = []
        self.captured: dict[Storage, Storage] = {}  # each with its stand-in
        self.holders: dict[Storage, list[Holder]] = {}  # through which those were reached
        self.placeholders: dict[Storage, Node] = {}  # by stand-in
        self.guards: list[Guard] = []
        self.carried: list[tuple[Slot, Structure]] = []  # slots whose tensors are passed in
        self.assigned: dict[Any, Slot] = {}
        self._symbols: dict[Any, Symbol] = {}
        self._known: set[Any] = set()  # the keys of slots that have been read or set
        self._local: dict[int, object] = {}  # objects made during the trace, by id
        self._positions: dict[int, int] = {}  # of the proxies, by id
        self._with_history: set[int] = set()  # the ids of proxies for computed tensors
        self._undo: list[tuple[Slot, Any]] = []

    def adopt(self, created: object) -> None:
        self._local[id(created)] = created

    def pass_in(self, tensor: Tensor, label: Any) -> Tensor:
        """A proxy for `tensor`, in which an axis is symbolic if it has had another size before."""
        shape = tuple(self._size((label, axis), size) for axis, size in enumerate(tensor.shape))
        node = placeholder(shape, tensor.dtype, place=tensor._storage.place)
        proxy = adopt_node(node)
        proxy._storage.scope = self.scope
        proxy._is_variable, proxy._grad, proxy._cached = tensor._is_variable, tensor._grad, None
        if _has_history(tensor):
            self._with_history.add(id(proxy))
            proxy._history = variable(node, None)
        self._positions[id(proxy)] = len(self.proxies)
        self.proxies.append(proxy)
        self.passed.append(proxy._storage)
        self.signatures.append(signature_of(tensor))
        self.placeholders[proxy._storage] = node
        return proxy

    def shadow_of(self, storage: Storage) -> Storage:
        if storage not in self.captured:
            assert storage.array is not None
            dtype = from_numpy(storage.array.dtype)
            node = placeholder(storage.array.shape, dtype, place=storage.place)
            shadow = self.captured[storage] = Storage(node, None)
            shadow.scope = self.scope
            self.placeholders[shadow] = node
        return self.captured[storage]

    def before_read(self, owner: object, name: str, carried: bool = False) -> None:
        slot = self._slot(owner, name)
        if slot is None or slot.key in self._known:
            return
        self._known.add(slot.key)
        if name == "_storage" and isinstance(owner, Tensor):
            if slot.position is None:  # a proxy's is whatever the call passes
                self.holders.setdefault(owner._storage, []).append(Holder(owner, owner._steps))
        elif carried or (slot.key in self.history.assigned and flatten(attribute(owner, name))[0]):
            tensors, structure = flatten(attribute(owner, name))
            proxies = [self.pass_in(x, (slot.key, n)) for n, x in enumerate(tensors)]
            self.carried.append((slot, structure))
            self.restore_afterwards(owner, name)
            slot.set(self.proxies, unflatten(structure, proxies))
        else:
            self.guards.append(attribute_guard(owner, name))

    def before_write(self, owner: object, name: str, value: Any) -> None:
        slot = self._slot(owner, name)
        if slot is None:
            return
        if isinstance(value, Tensor):
            if value is attribute(owner, name):  # as after `self.count += 1`: it must stay itself
                self.before_read(owner, name)
                return
            if value._is_variable and value._storage.array is not None:
                raise TraceError(
                    f"a static function cannot make a parameter {type(owner).__name__}.{name}; "
                    "assign it before the call"
                )
        self._known.add(slot.key)
        self.assigned[slot.key] = slot
        self.history.assigned.add(slot.key)
        self.restore_afterwards(owner, name)

    def before_new_history(self, tensor: TensorBase) -> None:
        """A call changes values only, so an eager graph through `tensor` would miss the write."""
        is_eager = tensor._history is not None and not tensor._history.is_traced
        if is_eager or id(tensor) in self._with_history:
            raise TraceError(
                "a static function cannot write to a tensor that was computed outside it and "
                "requires a gradient; detach() or clone() it"
            )
        self.restore_afterwards(tensor, "_history")

    def before_rebinding(self, tensor: TensorBase) -> None:
        if tensor._former is not None:
            self.restore_afterwards(tensor._former, "tensor")
        if slot := self._slot(tensor, "data"):
            self.assigned[slot.key] = DataSlot(tensor, "data", slot.position)
            for name in REBOUND:
                self.restore_afterwards(tensor, name)

    def restore_afterwards(self, owner: object, name: str) -> None:
        own = attribute(owner, "__dict__").get(name, MISSING)  # the class's must stay the class's
        self._undo.append((Slot(owner, name, None), own))

    def close(self) -> None:
        """Put back every attribute that the trace set: the compiled call will set them for real."""
        self.assumptions.recording = False
        while self._undo:
            slot, value = self._undo.pop()
            slot.set((), value)
        self._local.clear()

    def _size(self, axis: Any, size: int) -> Dim:
        """Axes that have always changed together share a symbol."""
        seen = self.history.sizes.setdefault(axis, set())
        seen.add(size)
        if len(seen) == 1:
            return size
        fresh = Symbol(f"n{len(self._symbols)}", size, self.assumptions)
        return self._symbols.setdefault((size, frozenset(seen)), fresh).size

    def _slot(self, owner: object, name: str) -> Slot | None:
        position = self._positions.get(id(owner))
        return (
            None if position is None and id(owner) in self._local else Slot(owner, name, position)
        )


@contextmanager
def dry_run(assumptions: Assumptions | None = None) -> Iterator[Trace]:
    """A trace that is only looked at: nothing is computed, and changes to modules do not last.

    Its inputs come from `symbolic_tensor`. `assumptions` are those of their symbolic sizes.
    """
    trace = Trace(TraceHistory())
    if assumptions is not None:
        trace.assumptions = assumptions
    try:
        with context.inside(trace.scope, trace), chained(in_loop=False), no_grad():
            yield trace
    finally:
        trace.close()


def symbolic_tensor(shape: Sequence[Dim], dtype: DType) -> Tensor:
    """An input of a `dry_run`, which has no elements."""
    return adopt_node(placeholder(tuple(shape), dtype))
