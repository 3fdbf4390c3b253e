"""Eager operations on a GPU. Each is a program of one node, with kernels that suit any size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from sampan.backends.gpu.array import GpuArray
from sampan.backends.gpu.calls import Region
from sampan.backends.gpu.runner import Runner
from sampan.backends.gpu.steps import GPU_TARGET
from sampan.compiler.expressions import Access, Buffer, load
from sampan.compiler.lowering import lower
from sampan.compiler.program import Nest, Program, Store
from sampan.ir.dtypes import DType
from sampan.ir.external import START, WAIT
from sampan.ir.graph import Graph
from sampan.ir.layout import Layout
from sampan.ir.node import Contents, Node, Primitive
from sampan.ir.primitives.elementwise import TRANSFER
from sampan.ir.primitives.sources import LITERAL, placeholder
from sampan.ir.sizes import numel

if TYPE_CHECKING:
    from sampan.backends.gpu.backend import GpuBackend

_REMEMBERED_PROGRAMS = 4096

Form: TypeAlias = tuple[DType, Layout]  # without an offset, which each run supplies


class Eager:
    def __init__(self, backend: GpuBackend) -> None:
        self._backend = backend
        self._operation = functools.lru_cache(_REMEMBERED_PROGRAMS)(self._operation_runner)
        self._copy = functools.lru_cache(_REMEMBERED_PROGRAMS)(self._copy_runner)

    def evaluate(self, node: Node) -> Contents:
        values = [source.value for source in node.inputs]
        if node.op is LITERAL:
            return node.attrs["array"]  # type: ignore[no-any-return]
        if node.op.is_view:
            return values[0].viewed(node.op, node.attrs)  # type: ignore[no-any-return]
        if not node.place:
            return np.asarray(values[0])
        if node.op is START:
            return self._start(node, values[0].copy())  # type: ignore[no-any-return]
        if node.op is WAIT:
            with self._backend.in_use():
                self._backend.calls.wait(values[0])
            return values[0][1]  # type: ignore[no-any-return]
        operands = self._backend.arrays.resident(values)
        if node.op is TRANSFER:
            return operands[0] if operands[0].is_contiguous else operands[0].copy()
        runner = self._operation(node.op, tuple(node.attrs.items()), _forms(operands))
        return runner.run(operands, {})[0]

    def assign(self, destination: GpuArray, value: Contents) -> None:
        (source,) = self._backend.arrays.resident([value])
        if source.may_overlap(destination):
            source = source.copy()
        self._copy(*_forms([destination, source])).run([destination, source], {})

    def _start(self, node: Node, source: GpuArray) -> Any:
        """Returns the source and the destination. As the call's key, they last until its wait."""
        backend, call = self._backend, node.attrs["call"]
        out = (
            source if call.works_in_place else backend.arrays.empty(node.attrs["shape"], node.dtype)
        )
        regions = (Region(x.block.handle, x.offset, x.shape, x.element) for x in (source, out))
        with backend.in_use():
            backend.calls.start((source, out), call, *regions)
        return source, out

    def _operation_runner(
        self, op: Primitive, attrs: tuple[tuple[str, Any], ...], forms: tuple[Form, ...]
    ) -> Runner:
        inputs = tuple(placeholder(layout.shape, dtype) for dtype, layout in forms)
        node = Node(op, inputs, dict(attrs), *op.infer(*inputs, **dict(attrs)))
        program = lower(Graph(inputs, [node]), [], GPU_TARGET, [layout for _, layout in forms])
        return Runner(self._backend, program, is_general=True)

    def _copy_runner(self, *forms: Form) -> Runner:
        destination, source = (
            Access(Buffer(dtype, numel(layout.shape), f"in{n}"), layout)
            for n, (dtype, layout) in enumerate(forms)
        )
        nest = Nest(source.layout.shape, (Store(*destination, load(source)),))
        program = Program([nest], [destination.buffer, source.buffer], [], {})
        return Runner(self._backend, program, is_general=True)


def _forms(arrays: Sequence[GpuArray]) -> tuple[Form, ...]:
    return tuple((x.element, x.layout._replace(offset=0) if x.offset else x.layout) for x in arrays)
