"""One trace of a function, compiled: when it applies, and how to call it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.activity import Activity, doing
from sampan.core.context import TraceError, context
from sampan.core.device import backend_at
from sampan.core.storage import Storage
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_array, node_of
from sampan.core.trace import Lessons, Trace, signature_of
from sampan.core.trees import Structure, flatten, unflatten
from sampan.core.variables import variable_guards
from sampan.core.watch import Watch
from sampan.ir import sizes
from sampan.ir.assumptions import Assumptions
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph
from sampan.ir.placement import Accelerator, Contents, common_place, is_dense, may_share_memory
from sampan.ir.primitives.external import chained
from sampan.ir.sizes import Bindings, Size, Symbol

if TYPE_CHECKING:
    from sampan.backends.interface import Timing

_REMEMBERED_SHAPES = 256
_LARGE_UPLOAD = 1 << 20  # bytes
_SHARED_MEMORY = (
    "an argument shares memory with another tensor that the compiled function uses, "
    "and the function writes to one of them; pass a clone()"
)


@dataclass(slots=True)
class Call:
    """A call that a specialization can serve."""

    tensors: list[Tensor]  # all that are passed in, the arguments first
    sizes: Bindings

    def settle(self, value: Any) -> Any:
        """`value` as it is in this call, if it is a symbolic size."""
        return sizes.evaluate(value, self.sizes) if isinstance(value, Size) else value


class Specialization:
    def __init__(
        self,
        function: Callable[..., Any],
        structure: Structure,
        keywords: Sequence[str],
        arguments: Sequence[Tensor],
        lessons: Lessons,
        mixed: DType | None,
    ) -> None:
        """Trace `function` on stand-ins for `arguments`, and compile it. No state changes.

        `structure` is that of a tuple of all arguments, the last of which go by `keywords`.
        """
        trace = Trace(lessons)
        try:
            with context.inside(trace.scope, trace), chained(in_loop=False) as calls:
                proxies = [trace.pass_in(x, n) for n, x in enumerate(arguments)]
                # A tensor that is passed twice is one tensor inside too.
                first = {
                    id(x): proxy
                    for x, proxy in reversed(list(zip(arguments, proxies, strict=True)))
                }
                given = unflatten(structure, [first[id(x)] for x in arguments])
                args = given[: len(given) - len(keywords)]
                kwargs = dict(zip(keywords, given[len(args) :], strict=True))
                result = _call(function, args, kwargs)
                self.assigned = list(trace.assigned.values())
                values = [slot.get(trace.proxies) for slot in self.assigned]
                results, self._structure = flatten([result, *values])
                outputs = [node_of(tensor) for tensor in results]
                outputs += [] if calls.is_empty else [calls.last]  # a result that `run` ignores
                stand_ins = [*(proxy._storage for proxy in trace.proxies), *trace.captured.values()]
                inputs = [trace.placeholders[storage] for storage in stand_ins]
                self._written = [n for n, x in enumerate(stand_ins) if x.read() is not inputs[n]]
                outputs += [stand_ins[position].read() for position in self._written]
        finally:
            trace.close()

        guards = trace.guards + variable_guards(function, args, kwargs, trace.guards)
        for guard in guards:
            if any(isinstance(x, Tensor) and x._storage.is_traced for x in guard.objects()):
                raise TraceError(
                    f"the compiled function left a traced tensor in {guard.description}; return "
                    "it, keep it in an attribute of a Module, or copy_() it into a lasting tensor"
                )
        self._watch = Watch(guards)
        self._arguments = len(arguments)
        self._carried = trace.carried
        self._signatures = trace.signatures
        self._bind = functools.lru_cache(_REMEMBERED_SHAPES)(
            functools.partial(_bind, [proxy.shape for proxy in trace.proxies], trace.assumptions)
        )
        captured = list(trace.captured)
        passed = len(trace.proxies)
        self._captured_at = {storage: n for n, storage in enumerate(captured, passed)}
        self._written_arguments = [n for n in self._written if n < passed]
        self._written_captured = [captured[n - passed] for n in self._written if n >= passed]
        self._borrowed = [storage for storage in captured if storage.is_borrowed]
        self._dtypes = [tensor.dtype for tensor in results]
        read = {slot.key for slot, _ in trace.carried}
        self._replaced_grads = [s for s in self.assigned if s.name == "_grad" and s.key not in read]
        self._uses_grads = any(s.name == "_grad" for s in [*self.assigned, *dict(self._carried)])
        graph = Graph(inputs, outputs).with_sizes(sizes.resolve)
        place = common_place("compile", [*graph.inputs, *graph.nodes])
        if place:
            _warn_of_uploads(place, captured)
        arrays = [storage.array for storage in captured]
        with doing(Activity.COMPILING):
            self.executable = backend_at(place).load(graph, arrays, self._written, mixed)

    def match(self, arguments: Sequence[Tensor]) -> Call | str:
        """The call, if this trace holds for it; otherwise what has changed."""
        if guard := self._watch.first_change():
            return f"{guard.description} changed"
        tensors = list(arguments)
        for slot, structure in self._carried:
            found, found_structure = flatten(slot.get(tensors))
            expected = self._signatures[len(tensors) : len(tensors) + len(found)]
            if found_structure != structure or [signature_of(x) for x in found] != expected:
                return f"{slot.name.lstrip('_')} appeared, vanished or changed its form"
            tensors += found
        bindings = self._bind(*[tensor.shape for tensor in tensors])
        return bindings if isinstance(bindings, str) else Call(tensors, bindings)

    def written(self, call: Call) -> list[Storage]:
        """The storages that running `call` changes."""
        return [call.tensors[n]._storage for n in self._written_arguments] + self._written_captured

    def run(self, call: Call, timings: list[Timing] | None = None) -> Any:
        tensors, bindings = call.tensors, call.sizes
        if self._written or self._uses_grads:
            self._refuse_aliases(call)
        passed = [*map(_input_array, tensors)]
        for slot in self._replaced_grads:  # free them first, so that their memory is used again
            slot.set(tensors, None)
        outputs = self.executable.run(passed, bindings, timings)

        for position in self._written_arguments:
            if tensors[position]._steps:
                tensors[position]._read().value[...] = passed[position]
            tensors[position]._storage.mark_overwritten()
        for storage in self._written_captured:
            storage.mark_overwritten()

        results = map(adopt_array, outputs, self._dtypes)
        values = unflatten(self._structure, results, call.settle)
        for position, slot in enumerate(self.assigned, 1):
            slot.set(tensors, values[position])
        return values[0]

    def _refuse_aliases(self, call: Call) -> None:
        """The trace took its inputs to be distinct, which matters once one of them changes."""
        seen: dict[Storage, int] = {}
        for position, tensor in enumerate(call.tensors):
            other = self._captured_at.get(tensor._storage)
            if other is None:
                other = seen.setdefault(tensor._storage, position)
                is_repeat = position < self._arguments and call.tensors[other] is tensor
                if other == position or is_repeat:
                    continue
            elif tensor._is_variable and self._uses_grads:
                raise TraceError(
                    "an argument is a parameter that the compiled function also reaches in another "
                    "way, so it would have two gradients; use it in one way only"
                )
            if position in self._written or other in self._written:
                raise TraceError(_SHARED_MEMORY)
        borrowed = [storage for storage in seen if storage.is_borrowed] + self._borrowed
        for written in set(borrowed).intersection(self.written(call)) if borrowed else ():
            others = (storage.array for storage in borrowed if storage is not written)
            if any(may_share_memory(written.array, array) for array in others):
                raise TraceError(_SHARED_MEMORY)


def _bind(
    traced: Sequence[sizes.Shape], assumptions: Assumptions, *shapes: tuple[int, ...]
) -> Bindings | str:
    """The symbols' values, if the trace holds for tensors of `shapes`; otherwise why not."""
    bindings: dict[Symbol, int] = {}
    for shape, expected in zip(shapes, traced, strict=True):
        for actual, size in zip(shape, expected, strict=True):
            if isinstance(size, Size):
                size = bindings.setdefault(sizes.symbols_in(size)[0], actual)
            if actual != size:
                return f"a shape changed from {sizes.describe(expected)} to {shape}"
    if not assumptions.hold_for(bindings):
        return "a size changed that the function compares, or reads as an int"
    return bindings


def _warn_of_uploads(place: Accelerator, captured: Sequence[Storage]) -> None:
    size = sum(x.array.nbytes for x in captured if isinstance(x.array, np.ndarray))
    if size >= _LARGE_UPLOAD:
        warnings.warn(
            f"a function compiled for {place} uses {size / 2**20:,.0f} MiB of tensors on the CPU "
            "that are not its arguments, and each call must upload them; move them with to()",
            RuntimeWarning,
            stacklevel=5,
        )


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The containers among the arguments are copies, so a change to one would be lost."""

    def contents() -> tuple[list[int], Structure]:
        tensors, structure = flatten((args, kwargs))
        return [id(tensor) for tensor in tensors], structure

    before = contents()
    result = function(*args, **kwargs)
    if contents() != before:
        raise TraceError(
            "a compiled function cannot change a list, dict or record that it was passed; "
            "return the new values, or change a copy"
        )
    return result


def _input_array(tensor: Tensor) -> Contents:
    if tensor._storage.array is not None and not tensor._steps:
        return tensor._storage.array
    value: Contents = tensor._read().value
    return value if is_dense(value) else value.copy()
