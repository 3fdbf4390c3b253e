"""A graph of ONNX's operators as a module."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sampan.activity import Activity, doing
from sampan.core.context import TraceError, context
from sampan.core.jit.trace import dry_run, symbolic_tensor
from sampan.core.tensor import Tensor, creation
from sampan.core.tensor.base import adopt_array, array_of
from sampan.core.tensor.recording import Fixed, recorded
from sampan.formats.onnx.config import decode_graph, encode_graph
from sampan.formats.onnx.folding import Known, Value, as_tensor
from sampan.formats.onnx.graph import OperatorGraph, names_in, reads, wired
from sampan.formats.onnx.interpreter import Analysis, Plan, Run
from sampan.formats.onnx.limits import (
    TooLargeError,
    UnsupportedError,
    read_file,
    require_room,
    require_total,
)
from sampan.formats.onnx.reader import read_graph
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.nn.net.interface import (
    GraphNet,
    NetGraph,
    Port,
    Shape,
    Step,
    TrialSizes,
    bind_inputs,
    check_input,
    named_axes,
)
from sampan.nn.net.network import FeedForwardNet
from sampan.nn.parameter import Parameter
from sampan.untrusted import hint, placed, quoted, within

# Of trial sizes: the first outlasts an image network's pooling, the second fits short sequences
_TRIAL_UNITS = (32, 1)


@doing(Activity.STORING)
def load(path: str | os.PathLike[str]) -> OnnxNet:
    """The network in an ONNX file, in evaluation mode. A faulty file raises a ValueError."""
    path = Path(path)
    return checked_net(read_graph(read_file(path), path, path.parent), path)


def net_of(kind: object, config: Mapping[str, Any]) -> GraphNet:
    """A stored network of either kind, without its weights."""
    if kind not in ("OnnxNet", "FeedForwardNet"):
        raise ValueError(f"its network is of the unknown kind {quoted(kind)}")
    return OnnxNet.from_config(config) if kind == "OnnxNet" else FeedForwardNet(**config)


def checked_net(graph: OperatorGraph, source: object) -> OnnxNet:
    """The network of a graph that came from outside. Errors name `source`."""
    try:
        net = OnnxNet(graph).eval()
        _check_by_tracing(net._run, net.inputs)
    except (ValueError, MemoryError) as error:
        raise placed(source, error) from None
    return net


class OnnxNet(GraphNet):
    """Runs and trains a graph of ONNX's operators. Its weights keep their names."""

    def __init__(self, graph: OperatorGraph) -> None:
        graph = wired(graph)
        require_total(sum(array.size for array in graph.tensors.values()))
        self._program = program = _Program(graph)
        parameters, buffers = dict(self._parameters), dict(self._buffers)
        for name, array in graph.tensors.items():
            if name not in program.constants:
                if name in program.analysis.learnt:
                    parameters[name] = Parameter(_tensor_of(array))
                else:
                    buffers[name] = _tensor_of(array)
        # In plain dicts, weights can have any name, "training" included.
        vars(self).update(_parameters=parameters, _buffers=buffers)
        self._doubts = graph.doubts

    def forward(
        self, /, *inputs: Tensor, outputs: str | Sequence[str] | None = None, **named: Tensor
    ) -> Any:
        """The graph's one output, or a tuple of them. Inputs go in order or by name.

        `outputs` chooses other values: a name gives one tensor, and a list of names a tuple. Only
        the operations that they depend on are run, and only their inputs are needed.
        """
        if context.trace and (obstacle := self._program.analysis.obstacle):
            raise TraceError(f"this OnnxNet runs only eagerly: {obstacle}")
        return self._run(*inputs, outputs=outputs, **named)

    def train(self, mode: bool = True) -> Self:
        if mode and self._doubts:
            learnt = {name for name, x in self.named_parameters() if x.requires_grad}
            for doubt in {text for name, text in self._doubts.items() if name in learnt}:
                warnings.warn(doubt, stacklevel=2)
            self._doubts = {}
        return super().train(mode)

    @property
    def inputs(self) -> list[Port]:
        return list(self._program.graph.inputs)

    @property
    def outputs(self) -> list[Port]:
        return list(self._program.graph.outputs)

    @property
    def graph(self) -> OperatorGraph:
        """The graph with the weights as they are now. On the CPU its arrays are not copies."""
        weights = {name: array_of(x, "OnnxNet.graph") for name, x in self._stored.items()}
        return replace(self._program.graph, tensors=self._program.graph.tensors | weights)

    @property
    def can_compile(self) -> bool:
        """False if a shape, a branch or the length of a loop depends on the data."""
        return self._program.analysis.obstacle is None

    def to_config(self) -> dict[str, Any]:
        """The graph in JSON's types, without the elements of what `state_dict()` holds."""
        return encode_graph(self.graph, self._program.constants)

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> OnnxNet:
        """A network in evaluation mode, whose weights are zeros until `load_state_dict`."""
        with within("OnnxNet"):
            graph = decode_graph(config)
        return checked_net(graph, "OnnxNet")

    def extra_repr(self) -> str:
        graph = self._program.graph
        inputs, outputs = ([port.name for port in x] for x in (graph.inputs, graph.outputs))
        return f"inputs={inputs}, outputs={outputs}, operations={len(graph.operations)}"

    def _net_graph(self) -> NetGraph:
        graph, stored, steps = self._program.graph, self._stored, []
        for each in graph.operations:
            sources, results = tuple(reads(each)), tuple(filter(None, each.outputs))
            name = each.name or next(iter(results), "")
            tensors = [stored[x] for x in sources if x in stored]
            steps.append(Step(name, each.type, sources, results, each.attributes, tensors))
        declared = {port.name: port for port in (*graph.outputs, *graph.inputs)}
        return NetGraph("OnnxNet", self.inputs, self.outputs, steps, declared)

    def _value_shapes(self) -> Mapping[str, Shape | None]:
        return _traced_shapes(self, self._program.graph)

    def _run(
        self, /, *inputs: Tensor, outputs: str | Sequence[str] | None = None, **named: Tensor
    ) -> Any:
        program = self._program
        outputs = program.outputs if outputs is None else outputs
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        ports, needed = program.graph.inputs, program.plan(names).needed
        given = bind_inputs("OnnxNet", [port.name for port in ports], inputs, named, needed)
        for port in ports:
            if port.name in given:
                _check_input(port, given[port.name])
        results = _follow(program, names, self.training, self._stored | given)
        return results[0] if isinstance(outputs, str) else results

    @property
    def _stored(self) -> dict[str, Tensor]:
        """The graph's own tensors, without any that were added to the module."""
        own = {**self._parameters, **self._buffers}
        return {name: own[name] for name in self._program.stored}

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        return list((self._stored | dict(super()._own_tensors())).items())  # in the graph's order


class _Program(Fixed):
    """All that never changes, in one object, which is cheap for a compiled function to guard."""

    def __init__(self, graph: OperatorGraph) -> None:
        self.analysis = Analysis(graph)
        kept = {name: x for name, x in graph.tensors.items() if name in self.analysis.constants}
        self.graph = replace(graph, tensors=kept)
        self.constants = {name: Known.of_array(array) for name, array in kept.items()}
        self.stored = [name for name in graph.tensors if name not in kept]
        names = [port.name for port in graph.outputs]
        self.outputs = names[0] if len(names) == 1 else names
        self._names = names_in(graph) - {""}
        self._plans: dict[tuple[str, ...], Plan] = {}

    def plan(self, outputs: tuple[str, ...]) -> Plan:
        if outputs not in self._plans:
            for name in set(outputs) - self._names:
                raise ValueError(f"OnnxNet: there is no value {name!r}{hint(name, self._names)}")
            self._plans[outputs] = Plan.of(self.graph, outputs)
        return self._plans[outputs]


@recorded
def _follow(
    program: _Program, outputs: tuple[str, ...], training: bool, tensors: dict[str, Tensor]
) -> tuple[Tensor, ...]:
    values: dict[str, Value] = {**program.constants, **tensors}
    Run(program.graph.opset, program.analysis.wanted, training).follow(
        program.plan(outputs), values
    )
    return tuple(as_tensor(values[name]) for name in outputs)


def _tensor_of(array: Array) -> Tensor:
    """A copy. The zeros that stand in for weights take no memory until they are overwritten."""
    if array.size > 1 and not any(array.strides) and not array.flat[0]:
        return adopt_array(np.zeros(array.shape, array.dtype), dtypes.from_numpy(array.dtype))
    return creation.tensor(array)


def _check_input(port: Port, value: Tensor) -> None:
    """Any floating-point type will do for another, since a network can be converted."""
    check_input("OnnxNet", port.name, port.shape, value)
    dtype = value.dtype if port.dtype is None else dtypes.from_numpy(port.dtype)
    if value.dtype is not dtype and not (dtype.is_floating_point and value.is_floating_point()):
        raise TypeError(
            f"OnnxNet: input {quoted(port.name)} must be {dtype.name}, not {value.dtype.name}"
        )


def _check_by_tracing(call: Callable[..., object], ports: Sequence[Port]) -> None:
    """Refuse a faulty or a monstrous graph as it is loaded, without computing anything.

    `call` is traced as far as it goes, on inputs whose open axes have size one.
    A graph need not work at that size, so a misfit counts only if every axis is fixed.
    """
    forms, is_exact = [], True
    for port in ports:
        if port.shape is None or port.dtype is None:
            return
        shape = tuple(size if isinstance(size, int) else 1 for size in port.shape)
        require_room(shape)
        is_exact &= shape == port.shape
        forms.append((shape, dtypes.from_numpy(port.dtype)))
    try:
        with dry_run():
            call(*(symbolic_tensor(*form) for form in forms))
    except TraceError:  # the rest depends on the data
        pass
    except ValueError as error:
        if is_exact or isinstance(error, TooLargeError | UnsupportedError):
            raise


def _traced_shapes(net: GraphNet, graph: OperatorGraph) -> dict[str, Shape | None]:
    """Those of all values, or only the declared ones if the graph cannot be traced."""
    declared = {port.name: port.shape for port in (*graph.outputs, *graph.inputs)}
    if any(port.shape is None for port in graph.inputs):
        return declared
    names = [name for operation in graph.operations for name in operation.outputs if name]
    for is_by_position, unit in itertools.product((False, True), _TRIAL_UNITS):
        sizes = _trial_sizes(graph.inputs, unit, is_by_position)
        with suppress(ValueError, TypeError, TraceError):
            first, second = (_trial(net, graph.inputs, names, sizes, number) for number in (0, 1))
            pairs = zip(names, first, second, strict=True)
            inputs = {port.name: _axes(port) for port in graph.inputs}
            return declared | inputs | {name: named_axes(a, b, sizes) for name, a, b in pairs}
    return declared


def _axes(port: Port) -> tuple[int | str, ...]:
    shape = enumerate(port.shape or ())
    return tuple(f"{port.name}_{n}" if axis is None else axis for n, axis in shape)


def _trial_sizes(ports: Sequence[Port], unit: int, is_by_position: bool) -> TrialSizes:
    """An axis that comes first is taken for the batch, and stays small.

    Files often give different names, or none, to axes that must be equal: hence `is_by_position`.
    """
    sizes: dict[str, tuple[int, int]] = {}
    for port in ports:
        for position, axis in enumerate(_axes(port)):
            if isinstance(axis, str) and axis not in sizes:
                size = 6 + (position if is_by_position else len(sizes))
                step = unit if position else 1
                sizes[axis] = size * step, (size + 5) * step
    return sizes


def _trial(
    net: GraphNet, ports: Sequence[Port], names: list[str], sizes: TrialSizes, number: int
) -> list[Shape]:
    with dry_run():
        inputs = [
            symbolic_tensor(
                [sizes[axis][number] if isinstance(axis, str) else axis for axis in _axes(port)],
                dtypes.float32 if port.dtype is None else dtypes.from_numpy(port.dtype),
            )
            for port in ports
        ]
        return [value.shape for value in net.eval()(*inputs, outputs=names)]
