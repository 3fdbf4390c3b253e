"""Gives back their own tensors to the layers that an exporter made share one.

Exporters store equal tensors once. In a network that is not yet trained, every bias and running
mean is then one vector of zeros, which is right for inference and ruins training.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sampan.formats.onnx.graph import Operation, OperatorGraph, names_in

_STATISTICS = (3, 4)  # among the inputs of BatchNormalization


def untied(graph: OperatorGraph, grow: Callable[[int], None]) -> OperatorGraph:
    """`grow` is told the bytes of each copy, before it is made."""
    tensors, frozen, operations = dict(graph.tensors), set(graph.frozen), []
    taken = names_in(graph)

    def is_vector(name: str) -> bool:
        return name in tensors and tensors[name].ndim == 1 and tensors[name].dtype.kind not in "biu"

    def copy(source: str, name: str) -> str:
        grow(tensors[source].nbytes)
        tensors[name] = tensors[source]
        if source in frozen:
            frozen.add(name)
        return name

    for operation in graph.operations:
        match operation:
            case Operation("Identity", (source,), (name,)) if (
                is_vector(source) and name and name not in tensors and not operation.attributes
            ):
                copy(source, name)
            case _:
                operations.append(operation)

    weights = {
        name
        for operation in operations
        for position, name in enumerate(operation.inputs)
        if not _is_statistic(operation, position)
    }
    for number, operation in enumerate(operations):
        inputs = list(operation.inputs)
        for position, name in enumerate(inputs):
            own = f"{name}#{number}.{position}"
            is_shared = _is_statistic(operation, position) and name in weights
            if is_shared and is_vector(name) and own not in taken:
                inputs[position] = copy(name, own)
                operations[number] = replace(operation, inputs=tuple(inputs))
    return replace(graph, operations=operations, tensors=tensors, frozen=frozen)


def _is_statistic(operation: Operation, position: int) -> bool:
    return operation.type == "BatchNormalization" and position in _STATISTICS
