"""Parts the tensors that an exporter merged, and joins those that it stored twice.

Exporters store equal tensors once. In a network that is not yet trained, every bias and running
mean is then one vector of zeros, which is right for inference and ruins training. They also fold a
transposition into a second copy of a tied weight.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sampan.formats.onnx.graph import (
    Operation,
    OperatorGraph,
    fresh_name,
    graphs_in,
    names_in,
    reads,
)
from sampan.formats.onnx.limits import MAX_COPIED, MAX_INLINED
from sampan.ir.node import Array

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_STATISTICS = (3, 4)  # among the inputs of BatchNormalization
# What PyTorch's exporters and the usual optimizers call a tensor that no module named
_ANONYMOUS = re.compile(r"onnx::|/|\d+$|val_\d+$|_v_\d+$|ortshared_")


class Use(NamedTuple):
    """One input of one operation."""

    number: int
    position: int


class Editor:
    """Changes a wired graph's stored tensors in place, and leaves what it computes as it is."""

    def __init__(self, graph: OperatorGraph) -> None:
        self.graph = graph
        self._taken = {name for each in graphs_in(graph) for name in names_in(each)}
        self._room = MAX_INLINED + MAX_COPIED * sum(x.nbytes for x in graph.tensors.values())
        self._released: set[str] = set()  # tensors that have lost a reader
        self._derivations: list[Operation] = []

    def is_float(self, name: str) -> bool:
        return name in self.graph.tensors and self.graph.tensors[name].dtype.kind not in "biu"

    def uses(self) -> dict[str, list[Use]]:
        """Of each stored float, outside nested graphs."""
        found = defaultdict(list)
        for number, operation in enumerate(self.graph.operations):
            for position, name in enumerate(operation.inputs):
                if self.is_float(name):
                    found[name].append(Use(number, position))
        return found

    def fresh(self, name: str) -> str:
        return fresh_name(name, self._taken)

    def store(self, name: str, array: Array) -> str:
        self.define(name := self.fresh(name), array)
        return name

    def define(self, name: str, array: Array) -> None:
        self._room -= array.nbytes
        if self._room < 0:
            raise ValueError(f"its shared tensors come to more than {MAX_COPIED} times their size")
        self.graph.tensors[name] = array

    def redirect(self, use: Use, name: str) -> None:
        operation = self.graph.operations[use.number]
        inputs = list(operation.inputs)
        self._released.update(inputs[use.position : use.position + 1])
        inputs[use.position : use.position + 1] = [name]
        self.graph.operations[use.number] = replace(operation, inputs=tuple(inputs))

    def derive(self, name: str, operator: str, *inputs: str) -> None:
        """Compute a stored tensor from other stored ones instead."""
        del self.graph.tensors[name]
        self._derivations.append(Operation(operator, inputs, (name,)))

    def finish(self) -> OperatorGraph:
        graph = self.graph
        # A later derivation may make what an earlier one reads.
        graph.operations = [*reversed(self._derivations), *graph.operations]
        read = {*(x for each in graph.operations for x in reads(each))}
        for name in self._released - read - {port.name for port in graph.outputs}:
            graph.tensors.pop(name, None)
        graph.frozen &= graph.tensors.keys()
        graph.scalars &= graph.tensors.keys()
        return graph


def is_uniform(array: Array) -> bool:
    """As a bias or a norm's weight is before training, and hardly ever after."""
    return bool(array.size and (array == array.flat[0]).all())


def is_anonymous(name: str) -> bool:
    return bool(_ANONYMOUS.match(name))


def part_aliases(editor: Editor, is_pytorch: bool) -> None:
    """Make a tensor of each `Identity` that stands for an equal one, as TorchScript writes them.

    A named alias is another entry of the state dict. An anonymous one was folded from either
    another parameter or the same, which the names of the modules that read them tell apart.
    """
    graph = editor.graph
    families: dict[str, list[str]] = {}  # by stored tensor: itself, and then its aliases
    modules: dict[str, str] = {}  # of each value's first reader
    for operation in graph.operations:
        match operation:
            case Operation("Identity", (source,), (alias,)) if (
                alias and editor.is_float(source) and not operation.attributes
            ):
                if source not in graph.frozen:
                    families.setdefault(source, [source]).append(alias)
            case _:
                for name in operation.inputs:
                    modules.setdefault(name, operation.name.rpartition("/")[0])
    uniform = {source for source in families if is_uniform(graph.tensors[source])}
    # As the layers of a new TransformerEncoder are
    has_clones = any(
        not is_anonymous(alias) for x in families.keys() - uniform for alias in families[x][1:]
    )

    originals: dict[str, str] = {}  # by alias: itself, or the one that it repeats
    for source, names in families.items():
        if not is_pytorch and not (source in uniform and graph.tensors[source].ndim == 1):
            continue
        first = {modules.get(source, ""): source}  # by module
        for alias in names[1:]:
            module = modules.get(alias, "")
            earlier = re.sub(r"_\d+$", "", module)  # a module's second call is "name_1"
            if not (is_pytorch and is_anonymous(alias)):
                originals[alias] = alias
            elif earlier in first and (earlier != module or source not in uniform):
                originals[alias] = first[earlier]
            else:
                originals[alias] = alias if source in uniform or has_clones else source
                first.setdefault(module, originals[alias])
            if originals[alias] == alias:
                editor.define(alias, graph.tensors[source])

    operations = []
    for operation in graph.operations:
        if not operation.outputs or (alias := operation.outputs[0]) not in originals:
            operations.append(operation)
        elif originals[alias] != alias:
            operations.append(replace(operation, inputs=(originals[alias],)))
    graph.operations = operations


def part_readers(editor: Editor, merges_silently: bool) -> None:
    """Part statistics from weights, and if the exporter `merges_silently`, untrained vectors.

    A layer that is applied twice shows by its matrix, and keeps its one bias.
    """
    graph = editor.graph
    makers = {name: operation for operation in graph.operations for name in operation.outputs}

    def layer_of(use: Use) -> Hashable:
        reader = graph.operations[use.number]
        before = [makers[x] for x in reader.inputs if x in makers and reader.type == "Add"]
        products = (x for x in (reader, *before) if x.type in PRODUCTS)
        matrices = (x for each in products for x in each.inputs[1:2] if editor.is_float(x))
        return next(matrices, use)

    def role_of(use: Use) -> Hashable:
        is_norm = graph.operations[use.number].type == "BatchNormalization"
        return use.position if is_norm and use.position in _STATISTICS else None

    for name, uses in editor.uses().items():
        array = graph.tensors[name]
        is_vector = array.ndim > 0 and array.size == max(array.shape)
        is_merged = merges_silently and len(uses) > 1 and is_vector and is_uniform(array)
        key_of = layer_of if is_merged else role_of
        names = {key_of(min(uses, key=lambda use: role_of(use) is not None)): name}
        for use in uses:
            if (key := key_of(use)) not in names:
                names[key] = editor.store(f"{name}#{use.number}.{use.position}", array)
                graph.frozen.update([names[key]] if name in graph.frozen else [])
            editor.redirect(use, names[key])


def join_transposes(editor: Editor, origin_of: Callable[[str], Hashable] = lambda _: None) -> None:
    """Tie each learnt matrix to the one of the same origin whose transpose it is."""
    graph = editor.graph
    matrices: dict[Hashable, list[str]] = defaultdict(list)

    def key_of(name: str, array: Array) -> Hashable:
        return origin_of(name), array.dtype, array.shape, array[:1].tobytes(), array[-1:].tobytes()

    for name, array in list(graph.tensors.items()):
        if array.ndim != 2 or name in graph.frozen or not editor.is_float(name):
            continue
        twins = matrices[key_of(name, array.T)]
        # Layers that merely start alike, as zeros or the identity, are not tied.
        is_tied = (
            len(twins) == 1
            and np.array_equal(graph.tensors[twins[0]], array.T)
            and not (is_uniform(array) or np.array_equal(array, array.T))
        )
        if is_tied:
            editor.derive(name, "Transpose", twins[0])
        else:
            matrices[key_of(name, array)].append(name)
