"""Recording a public call as one entry.

A function that is `recorded` runs once for each form of its arguments, in a trace, which shows what
it returns and what it writes. Later calls only repeat that on the tensors. It must depend on
nothing but its arguments and the gradient mode. A call that cannot be recorded just runs, and so
records its parts.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from sampan.core import draws
from sampan.core.aliases import Function
from sampan.core.context import TraceError, context, shared_state
from sampan.core.deferred.entries import PRODUCTS, VIEW, Entry, Family, results_of
from sampan.core.deferred.listing import tracing
from sampan.core.deferred.numbers import Numbers
from sampan.core.deferred.programs import cost_of
from sampan.core.deferred.short_path import ShortPath
from sampan.core.deferred.tape import Tape, current
from sampan.core.device import Device
from sampan.core.storage import Storage, View, stage
from sampan.core.tensor.base import Form, TensorBase, adopt_node
from sampan.ir import dtypes, sizes
from sampan.ir.autodiff import differentiable_ancestors
from sampan.ir.dtypes import DType
from sampan.ir.graph import ancestors
from sampan.ir.node import Node, mode
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import CHECK_INDEX, COPY
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.sources import placeholder
from sampan.ir.sizes import Dim

Class = TypeVar("Class", bound=type)

_REMEMBERED_FORMS = 4096
_VARIANTS = 8  # of one form, for floats that lead the function different ways
_SHORT = 20  # microseconds on NumPy, up to which a call on known values does not wait
_SMALL = 4096  # elements
_new = object.__new__


class Fixed:
    """An object that never changes, and so may be an argument of a recorded call."""


class _Token(enum.Enum):
    """What stands in a call's key for an argument that is not its own key."""

    TRUE, FALSE, FLOAT, GENERATOR, END = range(5)
    TUPLE, LIST, DICT, SLICE, RANGE, DEVICE = range(5, 11)
    __hash__ = object.__hash__


class _Float(NamedTuple):
    """Zero or NaN, for which equality cannot tell whether they have changed."""

    text: str


_TRUE, _FALSE, _FLOAT, _END = _Token.TRUE, _Token.FALSE, _Token.FLOAT, _Token.END
_OWN_KEYS = {int, str, type(None), type(...), DType, type}
_SEQUENCES = {tuple: _Token.TUPLE, list: _Token.LIST}
_MAKERS: dict[_Token, Callable[[list[Any]], Any]] = {
    _Token.TUPLE: tuple,
    _Token.LIST: list,
    _Token.DICT: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    _Token.SLICE: lambda items: slice(*items),
    _Token.RANGE: lambda items: range(*items),
    _Token.DEVICE: lambda items: Device._at(*items),
}

_known: dict[tuple[Any, ...], list[RecordedCall]] = {}  # an empty list: it cannot be recorded


def recorded(function: Function) -> Function:
    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Any:
        if mode.symbolic or mode.eager:
            return function(*args, **kwargs)
        key: list[Any] = [function, mode.grad_enabled]
        tensors: list[Any] = []
        floats: list[float] = []
        if _describe(args, key, tensors, floats):
            key.append(_END)
            if not kwargs or _describe([kwargs], key, tensors, floats):
                calls = _known.get(tuple(key))
                if calls and not floats:
                    call: RecordedCall | None = calls[0]
                else:
                    call = _find(tuple(key), calls, floats)
                if call and (result := call.apply(tensors, floats)) is not NotImplemented:
                    return result
        return function(*args, **kwargs)

    return cast("Function", record)


def recorded_methods(cls: Class) -> Class:
    """Make the public methods and the operators of a class `recorded`."""
    wrap = functools.cache(recorded)  # a method may have two names
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and (name[0] != "_" or name.endswith("__")):
            setattr(cls, name, wrap(method))
    return cls


def _describe(
    values: Iterable[Any], key: list[Any], tensors: list[Any], floats: list[float]
) -> bool:
    """Add what decides the course of a call to `key`. False if that is not possible."""
    for value in values:
        if isinstance(value, TensorBase):
            tensors.append(value)
            form = value._form or value._find_form()
            root = value if value._base is None else value._root()
            key.append(form.tracked if root._is_variable or root._history is not None else form)
        elif (kind := type(value)) in _OWN_KEYS:
            key.append(value)
        elif kind is float:
            if value > 0 or value < 0:
                floats.append(value)
                key.append(_FLOAT)
            else:
                key.append(_Float(repr(value)))
        elif kind is bool:
            key.append(_TRUE if value else _FALSE)
        elif isinstance(value, np.number | np.bool_) and value.dtype.kind in "biuf":
            _describe([value.item()], key, tensors, floats)
        elif isinstance(value, Fixed):
            key.append(value)
        elif kind is Device:
            key += _Token.DEVICE, value._place, _END
        elif kind is draws.Generator:
            tensors.append(value)
            key.append(_Token.GENERATOR)
        else:
            if kind in _SEQUENCES:
                key.append(_SEQUENCES[kind])
            elif kind is dict:
                key.append(_Token.DICT)
                value = [x for pair in value.items() for x in pair]
            elif kind is slice or kind is range:
                key.append(_Token.SLICE if kind is slice else _Token.RANGE)
                value = value.start, value.stop, value.step
            else:
                return False
            if not _describe(value, key, tensors, floats):
                return False
            key.append(_END)
    return True


def _rebuild(tokens: Iterator[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """The values that `_describe` was given. `convert` supplies tensors and numbers."""
    values: list[Any] = []
    for token in tokens:
        if token is _END:
            break
        if token in _MAKERS:
            values.append(_MAKERS[token](_rebuild(tokens, convert)))
        elif token is _TRUE or token is _FALSE:
            values.append(token is _TRUE)
        elif type(token) is _Float:
            values.append(float(token.text))
        else:
            values.append(convert(token) if type(token) in (Form, int, _Token) else token)
    return values


def _find(
    key: tuple[Any, ...], calls: list[RecordedCall] | None, floats: list[float]
) -> RecordedCall | None:
    for call in calls or ():
        if call.numbers.hold_for(floats):
            return call
    if calls == [] or context.before_creating:
        return None
    if len(_known) >= _REMEMBERED_FORMS:
        _known.clear()
    try:
        call = RecordedCall(key, floats)
    except TraceError:
        _known[key] = []
        return None
    except Exception:  # which the call itself will raise, from the user's line
        return None
    _known[key] = [call, *(calls or ())][:_VARIANTS]
    return call


class _Result(NamedTuple):
    """A new tensor, a view of an argument, or a new value for one."""

    form: Form
    argument: int = -1
    steps: tuple[View, ...] | None = None
    keeps_history: bool = False  # a view has a base, or a write was made with gradients on


class RecordedCall:
    """A function on arguments of one form."""

    def __init__(self, key: tuple[Any, ...], floats: list[float]) -> None:
        self.key = key
        self.numbers = Numbers(floats)
        given = [x for x in key if type(x) is Form or x is _Token.GENERATOR]
        self._forms = forms = [x if type(x) is Form else None for x in given]
        self._generator = forms.index(None) if None in forms else None
        with tracing(self.numbers):
            nodes = [x and placeholder(x.shape, x.dtype, x.requires_grad, x.place) for x in forms]
            proxies = [x and adopt_node(x) for x in nodes]
            for proxy, form in zip(proxies, forms, strict=True):
                if proxy is not None and form:
                    proxy._storage.layout = form.layout
            versions = [None if x is None else x._storage.node for x in proxies]
            scalars = map(self.numbers.scalar, range(len(floats)))
            stream = placeholder((2,), dtypes.int64)
            integers = (abs(x) for x in key if type(x) is int)
            result, self._draws = self._run(proxies, integers, scalars, stream)
            outputs = self._survey(result, proxies, versions)

        graph = ancestors(outputs)
        used, tracked = set(graph), set(differentiable_ancestors(outputs))
        self._reads = [(n, x in tracked) for n, x in enumerate(nodes) if x in used]
        self.weights = tuple(n for n, (at, _) in enumerate(self._reads) if given[at].is_parameter)
        self._outputs = [(x.shape, x.dtype, x.place, x.requires_grad) for x in outputs]
        self.count = len(outputs)
        self.is_differentiable = any(x.requires_grad for x in outputs)
        self.has_products = any(x.op in PRODUCTS or "body" in x.attrs for x in graph)
        self.has_views = any(x.steps is not None for x in self._results)
        self.can_fail = any(x.op is CHECK_INDEX for x in graph)
        self._is_views = all(x.steps is not None for x in self._results) and not self._writes
        self._is_copied_as_view = any(
            sizes.numel(x.form.shape) > _SMALL and step.op in (views.PERMUTE, views.EXPAND)  # type: ignore[operator]
            for x in self._results
            for step in x.steps or ()
        )

        unread = [x for x, node in zip(forms, nodes, strict=True) if x and node not in used]
        self.integers = (
            *(size for form in unread for size in form.shape),
            *(abs(x) for x in key if type(x) is int),
        )
        outline = (x.outline if type(x) is Form else (x < 0,) if type(x) is int else x for x in key)
        kinds = [(x.argument, x.steps is None) for x in (*self._results, *self._writes)]
        self.family = Family.of(*outline, *self._reads, *kinds, *self._picks, self._draws)

        inputs = [cast("Node", nodes[n]) for n, _ in self._reads]
        self._plan_short_path(graph, inputs, outputs)

    # Tracing

    def _run(
        self, tensors: Sequence[Any], integers: Iterator[Dim], floats: Iterator[Any], stream: Node
    ) -> tuple[Any, int]:
        """The function's result, and how many draws it has made."""
        remaining = iter(tensors)

        def convert(token: Any) -> Any:
            if type(token) is int:
                return -next(integers) if token < 0 else next(integers)
            return next(floats if token is _FLOAT else remaining)  # the global generator is None

        function, mode.grad_enabled, *rest = self.key
        tokens = iter(rest)
        args, (kwargs, *_) = _rebuild(tokens, convert), [*_rebuild(tokens, convert), {}]
        with draws.drawing_from(stream) as scope:
            return function(*args, **kwargs), cast("int", scope.draws)

    def _survey(self, result: Any, proxies: list[Any], versions: list[Any]) -> list[Node]:
        """Note what the call returns and writes, and give a node for each of those."""
        self._results: list[_Result] = []
        self._picks: list[int] = []  # where those are among the tensors that it returns
        self._writes: list[_Result] = []
        owners = {x._storage: n for n, x in enumerate(proxies) if x is not None}
        places = {id(x): ~n for n, x in enumerate(proxies)}  # of arguments, and then of results
        outputs, fresh = [], set()
        returned = _tensors_in(result)
        for position, x in enumerate(returned):
            if id(x) in places:
                continue
            is_view = x._storage in owners
            if x._is_variable or x._storage in fresh or any(s.op is GATHER for s in x._steps):
                raise TraceError("a result shares memory in a way that cannot be recorded")
            fresh.update([] if is_view else [x._storage])
            view = (owners[x._storage], x._steps, x._base is not None) if is_view else ()
            places[id(x)] = len(self._results)
            self._results.append(_Result(x._find_form(), *view))
            self._picks.append(position)
            outputs.append(x._read())
        self._pack = _packer(result, places)
        for n, (x, version) in enumerate(zip(proxies, versions, strict=True)):
            if x is not None and x._storage.node is not version:
                if any(view.argument == n for view in self._results):
                    raise TraceError("a call returns a view of what it writes")
                history = version if version.op is not views.DETACH else version.inputs[0]
                has_history = x._history is not (history if history.requires_grad else None)
                self._writes.append(_Result(x._find_form(), n, None, has_history))
                outputs.append(x._read() if has_history else x._storage.node)
        return outputs

    def _plan_short_path(self, graph: list[Node], inputs: list[Node], outputs: list[Node]) -> None:
        self._short: ShortPath | None = None
        self._index_checks: tuple[list[int], ShortPath] | None = None
        self._only_selects = False
        inputs = inputs + self.numbers.inputs
        is_tracked = self.is_differentiable or any(x.keeps_history for x in self._writes)
        if not (self._draws or is_tracked or any(x.place for x in graph)):
            # Moving data is exact and gains nothing from a kernel. Picking a little out of much
            # never waits, or all of it might be copied, or sent to a device.
            only_moves = all(map(_is_exact, graph)) and not self._writes
            self._only_selects = only_moves and _size(outputs) * 4 < _size(inputs)
            if only_moves or cost_of(graph, {}, per_node=1.5) <= _SHORT:
                self._short = ShortPath(inputs, outputs)
        checks = [
            x for x in graph if x.op is CHECK_INDEX and not any(map(_is_real, ancestors([x])))
        ]
        needed = set(ancestors(checks))
        if checks and not (self._draws or any(x.place for x in needed)):
            positions = [n for n, x in enumerate(inputs) if x in needed]
            self._index_checks = positions, ShortPath([inputs[n] for n in positions], checks, False)

    def replay(self, inputs: list[Node], integers: Iterator[Dim], floats: Any) -> list[Node]:
        given = {
            n: x if is_tracked else views.detach(x)
            for (n, is_tracked), x in zip(self._reads, inputs[: len(self._reads)], strict=True)
        }
        for n, form in enumerate(self._forms):
            if form and n not in given:
                shape = tuple(next(integers) for _ in form.shape)
                given[n] = placeholder(shape, form.dtype, place=form.place)
        mode.grad_enabled = True
        for write in self._writes:  # which must not mark the original as overwritten
            given[write.argument] = COPY(given[write.argument])
        proxies = [form and adopt_node(given[n]) for n, form in enumerate(self._forms)]
        memories = {id(x.memory) for x in given.values()}
        result, _ = self._run(
            proxies, integers, iter(floats), inputs[-1] if self._draws else _NO_NODE
        )
        mode.grad_enabled = True
        returned, outputs = _tensors_in(result), []
        for position, (_, argument, _, _) in zip(self._picks, self._results, strict=True):
            node = returned[position]._read()
            is_alias = argument < 0 and id(node.memory) in memories  # layouts are not replayed
            outputs.append(COPY(node) if is_alias else node)
        for _, argument, _, keeps_history in self._writes:
            proxy = proxies[argument]
            outputs.append(proxy._read() if keeps_history else proxy._storage.node)
        for node, (shape, *_) in zip(outputs, self._outputs, strict=True):
            assert node.ndim == len(shape), "a replay has taken another course"
        return outputs

    # Calling

    def apply(self, tensors: list[Any], floats: list[float]) -> Any:
        """The call's result, or NotImplemented if the function must run after all."""
        if context.before_creating:
            return NotImplemented
        if self._is_views:
            results = self._take_views(tensors, floats)
        elif self._writes:
            with shared_state:
                results = self._write(tensors, floats)
        elif self._short is not None and (arrays := self._known_arrays(tensors)) is not None:
            results = self._run_now(arrays, floats)
        else:
            results = self._defer(tensors, floats)
        if results is None:
            return NotImplemented
        if (scope := context.scope) is not None and scope.observe is not None:
            scope.observe(self, tensors, floats, results)
        return results[0] if self._pack is None else self._pack(tensors, results)

    def _take_views(self, tensors: list[Any], floats: list[float]) -> list[Any] | None:
        """Those of known values need no entry, unless a program would be handed a large copy."""
        if not self._results:
            return []
        storage = tensors[self._results[0].argument]._storage
        if storage.is_borrowed and self.is_differentiable:
            return None
        if storage.is_borrowed or not (
            storage.tape or self.is_differentiable or self._is_copied_as_view
        ):
            return [_view(tensors[x.argument], x) for x in self._results]
        return self._defer(tensors, floats)

    def _write(self, tensors: list[Any], floats: list[float]) -> list[Any] | None:
        storages = [getattr(x, "_storage", x) for x in tensors]
        has_aliases = len(set(storages)) < len(storages)
        if has_aliases and any(storages.count(storages[x.argument]) > 1 for x in self._writes):
            return None
        if context.scope is not None:
            for write in self._writes:
                tensors[write.argument]._require_writable()
        tape = current.tape
        is_short = self._short is not None and not tape.length
        if is_short and (arrays := self._known_arrays(tensors)) is not None:
            return self._run_now(arrays, floats, tensors)
        with tape:
            return self._defer(tensors, floats, may_cut=tape.depth == 1)

    def _known_arrays(self, tensors: list[Any]) -> list[Any] | None:
        if current.tape.depth and not self._only_selects:
            return None
        arrays = []
        for position, _ in self._reads:
            tensor = tensors[position]
            storage = tensor._storage
            if storage.tape is not None or storage.committed is None:
                return None
            arrays.append(tensor._contents() if tensor._steps else storage.committed)
        return arrays

    def _run_now(self, arrays: list[Any], floats: list[float], tensors: Any = ()) -> list[Any]:
        assert self._short is not None
        values = self._short(arrays, self.numbers, floats)
        results = []
        for result, array in zip(self._results, values, strict=False):
            results.append(_tensor(Storage(None, array, result.form.layout), result.form))
        for write, array in (
            zip(self._writes, values[len(results) :], strict=True) if tensors else ()
        ):
            tensor = tensors[write.argument]
            tensor._require_writable()
            tensor._storage.store(tensor._steps, array)
        return results

    def _defer(
        self, tensors: list[Any], floats: list[float], may_cut: bool = False
    ) -> list[Any] | None:
        tape = current.tape
        with shared_state:
            if tape.length >= tape.watch_from and (may_cut or not tape.depth):
                weight = self.weights and tensors[self._reads[self.weights[0]][0]]._storage.node
                tape.consider_cut(self, weight or None, self.is_differentiable)
            inputs = []
            for position, is_tracked in self._reads:
                tensor = tensors[position]
                storage = tensor._storage
                node = storage.node
                if storage.tape is not tape and (
                    node is None or storage.tape or storage.committed is None or tape.is_urgent
                ):
                    node = storage.read()
                if is_tracked or tensor._steps:
                    cached = tensor._cached
                    node = cached[1] if cached and cached[0] is node else tensor._read()
                if node.requires_grad and not is_tracked and self.is_differentiable:
                    node = views.DETACH(node)
                inputs.append(node)
            if self._index_checks is not None and not self._has_good_indices(inputs):
                return None
            if self._draws:
                generator = draws.default if self._generator is None else tensors[self._generator]
                inputs.append(generator._reserve(self._draws))
            entry = Entry(self, inputs, floats, self.is_differentiable)
            tape.add(entry)
            return self._hand_out(tape, entry, tensors)

    def _has_good_indices(self, inputs: list[Node]) -> bool:
        """Those that are known are checked now. Running the function raises its own error."""
        assert self._index_checks is not None
        positions, check = self._index_checks
        arrays = [inputs[n].value for n in positions]
        try:
            if all(x is not None for x in arrays):
                check(arrays, self.numbers, ())
        except (LookupError, ValueError, ArithmeticError):
            if current.tape.depth or any(x.value is None for x in inputs):
                raise
            return False
        return True

    def _hand_out(self, tape: Tape, entry: Entry, tensors: list[Any]) -> list[Any]:
        results, nodes = [], results_of(entry, self._outputs)
        for result, node in zip(self._results, nodes, strict=False):
            if result.steps is None:
                tensor = _tensor(Storage(node, None, result.form.layout), result.form)
                tensor._history = node if node.requires_grad else None
                tensor._cached = node, node
            else:
                tensor = _view(tensors[result.argument], result)
                data = tensor._storage.read()
                node.op, node.memory = VIEW, data.memory
                tensor._cached = data, node
            results.append(tensor)
        if self._writes:
            whole = []
            for write, node in zip(self._writes, nodes[len(results) :], strict=True):
                tensor = tensors[write.argument]
                if write.keeps_history or tensor._steps or type(tensor._storage) is not Storage:
                    with mode.using(grad_enabled=write.keeps_history):
                        tensor._write(node, is_exclusive=True)
                else:
                    whole.append((tensor._storage, node))
            stage(whole, tape)
        return results


_NO_NODE: Any = None


def _tensor(storage: Storage, form: Form) -> Any:
    tensor = _new(TensorBase._public)
    tensor._storage = storage
    tensor.shape = form.shape
    tensor.dtype = form.dtype
    tensor._form = form
    return tensor


def _view(source: TensorBase, result: _Result) -> Any:
    view = _tensor(source._storage, result.form)
    view._steps = source._steps + result.steps  # type: ignore[operator]
    if result.keeps_history:
        view._join(source._root())
    return view


def _tensors_in(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [x for part in result for x in _tensors_in(part)]
    if result is not None and not isinstance(result, TensorBase):
        raise TraceError("a call returns something other than tensors")
    return [] if result is None else [result]


def _packer(result: Any, places: dict[int, int]) -> Callable[[list[Any], list[Any]], Any] | None:
    """What makes the like of `result` from arguments and new tensors. None takes the only one."""

    def packer(part: Any) -> Callable[[list[Any], list[Any]], Any]:
        if part is None:
            return lambda given, made: None
        if isinstance(part, TensorBase):
            place = places[id(part)]
            return lambda given, made: given[~place] if place < 0 else made[place]
        make, parts = getattr(part, "_make", type(part)), list(map(packer, part))
        return lambda given, made: make([each(given, made) for each in parts])

    return None if isinstance(result, TensorBase) and places[id(result)] == 0 else packer(result)


def _is_exact(node: Node) -> bool:
    """Whether it only moves data, or works out where to."""
    if node.op.only_moves or not node.inputs:
        return "body" not in node.attrs
    return node.op.is_elementwise and not any(map(_is_real, (node, *node.inputs)))


def _is_real(node: Node) -> bool:
    return node.dtype.is_floating_point


def _size(nodes: Sequence[Node]) -> int:
    return sum(sizes.example(sizes.numel(x.shape)) for x in nodes)
