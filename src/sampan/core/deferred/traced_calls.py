"""What one trace shows about a function: what it reads, returns and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from sampan.core import draws
from sampan.core.context import TraceError
from sampan.core.deferred.arguments import FLOAT, Token, rebuild
from sampan.core.deferred.entries import PRODUCTS, Call, Family
from sampan.core.deferred.listing import tracing
from sampan.core.deferred.numbers import Numbers
from sampan.core.storage import View
from sampan.core.tensor.base import Form, TensorBase, adopt_node
from sampan.ir import dtypes
from sampan.ir.autodiff import differentiable_ancestors
from sampan.ir.graph import ancestors
from sampan.ir.node import Node, mode
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import CHECK_INDEX, COPY
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.sources import placeholder
from sampan.ir.sizes import Dim, example

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


class Result(NamedTuple):
    """A new tensor, a view of an argument, or a new value for one."""

    form: Form
    argument: int = -1
    steps: tuple[View, ...] | None = None
    keeps_history: bool = False  # a view has a base, or a write was made with gradients on


class TracedCall(Call):
    """A function on arguments of one form. It raises a TraceError if it cannot be recorded."""

    def __init__(self, key: tuple[Any, ...], floats: list[float]) -> None:
        self.key = key
        self.numbers = Numbers(floats)
        # Of the tensors among the arguments, and None for a generator
        given = (x for x in key if type(x) is Form or x is Token.GENERATOR)
        self.forms = [x if type(x) is Form else None for x in given]
        self.results: list[Result] = []
        self.writes: list[Result] = []
        self._picks: list[int] = []  # where the results are among the tensors that it returns
        integers = [abs(x) for x in key if type(x) is int]
        with tracing(self.numbers):
            nodes = {
                n: placeholder(form.shape, form.dtype, form.requires_grad, form.place)
                for n, form in enumerate(self.forms)
                if form
            }
            proxies = {n: adopt_node(node) for n, node in nodes.items()}
            for n, form in enumerate(self.forms):
                if form:
                    proxies[n]._storage.layout = form.layout
            before = {n: (x._storage.node, x._history) for n, x in proxies.items()}
            scalars = map(self.numbers.scalar, range(len(floats)))
            stream = placeholder((2,), dtypes.int64)
            result, self.draws = self._run(proxies, iter(integers), scalars, stream)
            outputs = self._survey(result, proxies) + self._survey_writes(proxies, before)

        graph = ancestors(outputs)
        used, tracked = set(graph), set(differentiable_ancestors(outputs))
        # The arguments whose values it needs, with whether a gradient flows to each
        self.reads = [(n, x in tracked) for n, x in nodes.items() if x in used]
        self.outputs = [(x.shape, x.dtype, x.place, x.requires_grad) for x in outputs]
        self.is_differentiable = any(x.requires_grad for x in outputs)

        self.count = len(outputs)
        parameters = {n for n, form in enumerate(self.forms) if form and form.is_parameter}
        self.weights = tuple(n for n, (at, _) in enumerate(self.reads) if at in parameters)
        self.has_products = any(x.op in PRODUCTS or "body" in x.attrs for x in graph)
        self.has_views = any(x.steps is not None for x in self.results)
        self.can_fail = any(x.op is CHECK_INDEX for x in graph)
        unread = [example(size) for x in nodes.values() if x not in used for size in x.shape]
        self.integers = (*unread, *integers)
        outline = (x.outline if type(x) is Form else (x < 0,) if type(x) is int else x for x in key)
        kinds = [(x.argument, x.steps is None) for x in (*self.results, *self.writes)]
        self.family = Family.of(*outline, *self.reads, *kinds, *self._picks, self.draws)
        self._prepare(graph, [nodes[n] for n, _ in self.reads], outputs)

    def replay(self, inputs: list[Node], integers: Iterator[Dim], floats: Any) -> list[Node]:
        """Layouts decide only what shares memory, so all are taken to be C order's."""
        stream = inputs.pop() if self.draws else None
        given = {
            n: x if is_tracked else views.detach(x)
            for (n, is_tracked), x in zip(self.reads, inputs, strict=True)
        }
        for n, form in enumerate(self.forms):
            if form and n not in given:
                shape = tuple(next(integers) for _ in form.shape)
                given[n] = placeholder(shape, form.dtype, place=form.place)
        mode.grad_enabled = True
        for write in self.writes:  # which must not mark the original as overwritten
            given[write.argument] = COPY(given[write.argument])
        proxies = {n: adopt_node(node) for n, node in given.items()}
        returned = _tensors_in(self._run(proxies, integers, iter(floats), stream)[0])
        mode.grad_enabled = True
        memories, outputs = {x.memory for x in given.values()}, []
        for position, result in zip(self._picks, self.results, strict=True):
            node = returned[position]._read()
            outputs.append(COPY(node) if result.steps is None and node.memory in memories else node)
        return outputs + [_written(proxies[x.argument], x) for x in self.writes]

    def _prepare(self, graph: list[Node], inputs: list[Node], outputs: list[Node]) -> None:
        """A subclass's turn to look at the graph, which is not kept."""

    def _run(
        self,
        tensors: dict[int, Tensor],
        integers: Iterator[Dim],
        floats: Iterator[Any],
        stream: Node | None,
    ) -> tuple[Any, int]:
        """The function's result, and how many draws it has made from `stream`."""
        remaining = map(tensors.get, range(len(self.forms)))

        def convert(token: Any) -> Any:
            if type(token) is int:
                return -next(integers) if token < 0 else next(integers)
            return next(floats if token is FLOAT else remaining)

        function, mode.grad_enabled, *rest = self.key
        tokens = iter(rest)
        args, (kwargs, *_) = rebuild(tokens, convert), [*rebuild(tokens, convert), {}]
        with draws.drawing_from(stream) as scope:
            return function(*args, **kwargs), cast("int", scope.draws)

    def _survey(self, result: Any, proxies: dict[int, Tensor]) -> list[Node]:
        """Note the tensors that the call has made, and give a node for each."""
        owners = {x._storage: n for n, x in proxies.items()}
        places = {id(x): ~n for n, x in proxies.items()}  # of arguments, and then of results
        outputs, fresh = [], set()
        for position, x in enumerate(_tensors_in(result)):
            if id(x) in places:
                continue
            if x._is_variable or x._storage in fresh or any(s.op is GATHER for s in x._steps):
                raise TraceError("a result shares memory in a way that cannot be recorded")
            places[id(x)] = len(self.results)
            if x._storage in owners:
                view = owners[x._storage], x._steps, x._base is not None
                self.results.append(Result(x._find_form(), *view))
            else:
                fresh.add(x._storage)
                self.results.append(Result(x._find_form()))
            self._picks.append(position)
            outputs.append(x._read())
        self.pack = _packer(result, places)
        return outputs

    def _survey_writes(self, proxies: dict[int, Tensor], before: dict[int, Any]) -> list[Node]:
        for n, x in proxies.items():
            version, history = before[n]
            if x._storage.node is not version:
                if any(view.argument == n for view in self.results):
                    raise TraceError("a call returns a view of what it writes")
                self.writes.append(Result(x._find_form(), n, None, x._history is not history))
        return [_written(proxies[x.argument], x) for x in self.writes]


def _written(proxy: Tensor, write: Result) -> Node:
    return proxy._read() if write.keeps_history else proxy._storage.read()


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
