"""The parameters of a PyTorch module, from what the dynamo exporter records in its file.

That exporter's optimizer folds whatever is computed from stored tensors, merges equal tensors of
any kind, and drops biases of zeros. But the file lists the module's parameters and buffers, quotes
the PyTorch call that each operation comes from, and names what each tensor was folded from.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from sampan.formats.onnx.graph import Operation
from sampan.formats.onnx.tied_weights import PRODUCTS, Editor, Use, join_transposes
from sampan.formats.protobuf import Message
from sampan.untrusted import quoted

# The entries of the module that a tensor stands for. A constant has none.
Sources: TypeAlias = tuple[str, ...]

_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.MULTILINE)
_QUOTED = re.compile(r"'([^']*)'")
# A folded value has the name of the call that made it. These leave a parameter's elements alone.
_SELECTION = re.compile(
    r"(view|reshape|(un)?squeeze|permute|transpose|t|numpy_t|clone|slice|select|embedding|expand"
    r"|repeat)(_\d+)?"
)


class Call(NamedTuple):
    """One call in the module's `forward`, which became one operation or several."""

    name: str
    function: str
    arguments: tuple[str, ...]  # its tensors: the names of entries, inputs and earlier calls
    module: str

    @staticmethod
    def of(node: Message) -> Call:
        notes = _notes(node)
        text = notes.get("pkg.torch.onnx.fx_node", "")
        name, *arguments = re.findall(r"%(\w+)", text) or [""]
        scopes = _QUOTED.findall(notes.get("pkg.torch.onnx.name_scopes", ""))  # the call is last
        function = text.partition("target=")[2].partition("]")[0]
        return Call(name, function, tuple(arguments), "".join(scopes[-2:-1]))


_UNRECORDED = Call("", "", (), "")


class Record(NamedTuple):
    entries: dict[str, str]  # the name in the module of each argument that is a stored tensor
    parameters: list[str]
    calls: dict[str, Call]  # by an operation's first output
    folded_from: dict[str, list[str]]

    @staticmethod
    def of(graph: Message) -> Record | None:
        signature = _notes(graph).get("pkg.torch.export.ExportedProgram.graph_signature", "")
        listed = _ENTRY.findall(signature)
        calls = {node.output[0]: Call.of(node) for node in graph.node if node.output}
        if "USER_OUTPUT\n" not in signature or not any(x.name for x in calls.values()):
            return None
        return Record(
            {argument: name for argument, _, name in listed},
            [name for _, kind, name in listed if kind == "PARAMETER"],
            calls,
            {
                x.name: _QUOTED.findall(_notes(x).get("pkg.onnxscript.optimizer.folded_from", ""))
                for x in graph.value_info
            },
        )


def restore_parameters(editor: Editor, record: Record) -> None:
    """Give each entry of the module a tensor of its own, and learn only its parameters."""
    _Restoration(editor, record).run()


class _Restoration:
    def __init__(self, editor: Editor, record: Record) -> None:
        self._editor, self._graph, self._record = editor, editor.graph, record
        self._entries, self._parameters = set(record.entries.values()), set(record.parameters)
        self._sources: dict[Use, Sources] = {}
        self._whole: set[str] = set()  # the parameters that train as they did
        self._altered: set[str] = set()  # unless something was computed from them, and stored
        self._calls = {call.name: call for call in record.calls.values()}
        self._present = {*self._calls, *record.entries, *(x.name for x in self._graph.inputs)}

        # By module, the parameters of which the file shows no trace
        shown = {x for call in record.calls.values() for x in self._given_to(call)}
        shown.update(x for name in self._graph.tensors for x in self._origins(name))
        self._unseen: dict[str, list[str]] = defaultdict(list)
        for name in (x for x in record.parameters if x not in shown):
            self._unseen[name.rpartition(".")[0]].append(name)

    def run(self) -> None:
        graph, editor = self._graph, self._editor
        self._repeat_cuts()
        uses: dict[Call, list[Use]] = defaultdict(list)
        for number, operation in enumerate(graph.operations):
            uses[self._call(operation)] += [
                Use(number, position)
                for position, name in enumerate(operation.inputs)
                if editor.is_float(name) and name not in graph.frozen
            ]
        for call, own in uses.items():
            self._identify(call, own)
        sources = self._part()
        learnt = [name for name, x in sources.items() if not self._parameters.isdisjoint(x)]
        graph.learn_only(learnt)
        join_transposes(editor, sources.get)
        for name in learnt:
            if name.startswith(("expand", "repeat")) and name in graph.tensors:
                self._unexpand(name, sources[name][0])
        whole = self._whole - self._altered
        if lost := [x for x in self._record.parameters if x not in whole]:
            graph.doubts = dict.fromkeys(
                learnt,
                f"the exporter folded or dropped the parameters {quoted(lost)}, so this network "
                "trains without them; to train the original, export it with optimize=False",
            )

    def _repeat_cuts(self) -> None:
        """Give each module its own `Split` of a merged parameter, and what follows from that alone.

        The optimizer cannot fold a `Split`, and leaves it without a record of its call.
        """
        tensors, operations = self._graph.tensors, []
        cuts: dict[str, Operation] = {}  # by output
        repeated: dict[tuple[str, str], str] = {}  # by value and module

        originals = {operation.outputs for operation in self._graph.operations}

        def own(value: str, module: str) -> str:
            if (value, module) not in repeated:
                cut = cuts[value]
                source, *settings = cut.inputs
                if source in cuts:
                    source = own(source, module)
                elif source.rpartition(".")[0] != module and (unseen := self._unseen[module]):
                    kind = source.rpartition(".")[2]
                    unseen.remove(name := min(unseen, key=lambda x: not x.endswith(kind)))
                    source = self._editor.store(name, tensors[source])
                outputs = cut.outputs
                if source != cut.inputs[0]:
                    outputs = tuple(self._editor.fresh(f"{x}#{module}") for x in outputs)
                    operations.append(replace(cut, inputs=(source, *settings), outputs=outputs))
                repeated.update(zip(((x, module) for x in cut.outputs), outputs, strict=True))
            return repeated[value, module]

        for operation in self._graph.operations:
            call, first = self._call(operation), "".join(operation.inputs[:1])
            is_cut = operation.type == "Split" and not call.name and first in self._parameters
            is_turned = (
                operation.type == "Transpose" and first in cuts and cuts[first].type == "Split"
            )
            if (is_cut and first in tensors) or is_turned:
                cuts |= dict.fromkeys(filter(None, operation.outputs), operation)
            elif not cuts.keys().isdisjoint(operation.inputs):
                inputs = (own(x, call.module) if x in cuts else x for x in operation.inputs)
                operation = replace(operation, inputs=tuple(inputs))
            operations.append(operation)
        self._graph.operations = operations
        # A part that nothing reads was merged with another layer's, data and all.
        read = {name for operation in operations for name in operation.inputs}
        for split in (x for x in operations if x.type == "Split" and x.outputs not in originals):
            self._altered.update(() if read.issuperset(split.outputs) else split.inputs[:1])

    def _identify(self, call: Call, uses: list[Use]) -> None:
        """Match the tensors that a call's operations read with the entries that it was given."""
        given = self._given_to(call)
        operations = [self._graph.operations[use.number] for use in uses]
        if not call.name:
            self._match({use: self._origins(self._tensor(use)) for use in uses})
        elif "batch_norm" in call.function and any(x.type in PRODUCTS for x in operations):
            # The layer before it has taken in its weights.
            self._altered.update(given)
            for use in [*uses, *self._restore_bias(uses[0], f"{call.module}.bias")]:
                self._match({use: (*given, *self._origins(self._tensor(use)))})
        elif re.search(r"(batch|layer|group|instance|rms)_norm", call.function):
            # Its entries come last, after any ones and zeros that an operator insists on.
            self._match({use: (x,) for use, x in zip(uses[::-1], given[::-1], strict=False)})
        else:
            self._match_by_name(uses, given)
        for use in uses:
            if use not in self._sources:
                self._sources[use] = self._computed_from(call, use)
        for name in given:  # a tied parameter is listed under each name, and used under one
            twin = f"{call.module}.{name.rpartition('.')[2]}"
            self._whole.update([twin] if twin in self._unseen[call.module] else [])

    def _match_by_name(self, uses: list[Use], given: list[str]) -> None:
        """A tensor that has none of the `given` names was merged, and takes one that is left."""
        left = list(given)
        for use in uses:
            own = tuple(x for x in self._origins(self._tensor(use)) if x in given)
            if own and (not left or not set(own).isdisjoint(left)):
                self._match({use: own})
                left = [x for x in left if x not in own]
        for use in sorted(uses, key=lambda use: not self._graph.tensors[self._tensor(use)].ndim):
            kind = self._graph.operations[use.number].type
            if use in self._sources or (kind in ("RNN", "GRU", "LSTM") and use.position > 3):
                continue
            own = tuple(x for x in self._origins(self._tensor(use)) if x in given)
            # A tensor that was joined from several, as an LSTM's are, stands for as many.
            count = max(len(self._origins(self._tensor(use))), 1)
            if left or own:
                self._match({use: tuple(left[:count]) or own})
                del left[:count]
        if left and uses:
            self._match(dict.fromkeys(self._restore_bias(uses[-1], left[0]), (left[0],)))

    def _match(self, sources: dict[Use, Sources]) -> None:
        self._sources |= sources
        self._whole.update(*sources.values())

    def _computed_from(self, call: Call, use: Use) -> Sources:
        """For a tensor that is no entry of the call: a folded argument, or else a constant."""
        name = self._tensor(use)
        origins = self._origins(name)
        is_own = name in call.arguments or self._graph.operations[use.number].type in PRODUCTS
        if not is_own:
            if self._present.issuperset(call.arguments) or self._parameters.isdisjoint(origins):
                return ()
            if unseen := self._unseen[call.module]:  # it was folded, and then merged
                origins = (unseen.pop(0),)
            elif name in self._entries or self._graph.tensors[name].size == 1:
                return ()
        is_selected = name in self._entries or _SELECTION.fullmatch(name)
        (self._whole if is_selected else self._altered).update(origins)
        return origins

    def _restore_bias(self, weight: Use, name: str) -> list[Use]:
        """Give back its zeros to the product that reads `weight`, if it has no bias."""
        array = self._graph.tensors[self._tensor(weight)]
        match self._graph.operations[weight.number] if array.ndim > 1 and weight.position else None:
            case Operation("Conv", (_, _)) | Operation("Gemm", (_, _), _, {"transB": 1}):
                size = array.shape[0]
            case Operation("Gemm", (_, _)):
                size = array.shape[1]
            case Operation("ConvTranspose", (_, _), _, attributes):
                groups = attributes.get("group", 1)
                size = array.shape[1] * (groups if groups in range(1, len(array) + 1) else 1)
            case _:
                return []
        bias = Use(weight.number, 2)
        zeros = np.broadcast_to(np.zeros((), array.dtype), size)
        if name not in self._graph.tensors or not np.array_equal(self._graph.tensors[name], zeros):
            name = self._editor.store(name, zeros)
        self._editor.redirect(bias, name)
        return [bias]

    def _part(self) -> dict[str, Sources]:
        """Store a tensor once for each of the things that it stands for."""
        tensors = self._graph.tensors
        groups: dict[str, dict[Sources, list[Use]]] = defaultdict(lambda: defaultdict(list))
        for use, each in self._sources.items():
            groups[self._tensor(use)][tuple(sorted(set(each)))].append(use)
        found = {name: self._origins(name) for name in filter(self._editor.is_float, tensors)}
        for name, meanings in groups.items():
            kept = found[name] if found[name] in meanings else next(iter(meanings))
            for sources, uses in meanings.items():
                own = name
                if sources != kept:
                    is_as_named = name in self._entries and len(sources) == 1
                    stem = sources[0] if is_as_named else f"{name}#{''.join(sources[:1])}"
                    own = self._editor.store(stem, tensors[name])
                found[own] = sources
                for use in uses:
                    self._editor.redirect(use, own)
        return found

    def _unexpand(self, name: str, parameter: str) -> None:
        """One row again, of what was repeated for each example of a fixed batch."""
        array = self._graph.tensors[name]
        sizes = {size for port in self._graph.inputs for size in (port.shape or ())[:2]}
        for axis, size in enumerate(array.shape):
            if size > 1 and size in sizes and (array == (row := array.take([0], axis))).all():
                shape = self._editor.store(f"{name}#shape", np.array(array.shape, np.int64))
                self._editor.derive(name, "Expand", self._editor.store(parameter, row), shape)
                return

    def _call(self, operation: Operation) -> Call:
        call = self._record.calls.get(next(filter(None, operation.outputs), ""), _UNRECORDED)
        is_part = call.function == "operator.getitem" and call.arguments  # of a call's results
        return self._calls.get(call.arguments[0], call) if is_part else call

    def _tensor(self, use: Use) -> str:
        return self._graph.operations[use.number].inputs[use.position]

    def _origins(self, tensor: str) -> Sources:
        names = {tensor, *self._record.folded_from.get(tensor, ())}
        return tuple(sorted(names & self._entries))

    def _given_to(self, call: Call) -> list[str]:
        entries = self._record.entries
        return list(dict.fromkeys(entries[x] for x in call.arguments if x in entries))


def _notes(message: Message) -> dict[str, str]:
    pairs = ((x.key, x.value) for x in message.metadata_props)
    return {key.decode(errors="replace"): text.decode(errors="replace") for key, text in pairs}
