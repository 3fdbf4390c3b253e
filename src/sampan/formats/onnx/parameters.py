"""Which of a file's stored tensors were the parameters of the network that was exported.

ONNX has no word for that. Sampan and PyTorch's dynamo exporter write it down, each in its own way.
For other files it follows from how each tensor is used, what it holds and what it is called.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sampan.formats.onnx import dynamo
from sampan.formats.onnx.graph import Operation, graphs_in
from sampan.formats.onnx.tied_weights import (
    PRODUCTS,
    Editor,
    is_anonymous,
    join_transposes,
    part_aliases,
    part_readers,
)
from sampan.formats.protobuf import Message
from sampan.ir.node import Array
from sampan.untrusted import quoted

PARAMETER, CONSTANT = "parameter", "constant"  # the doc_string of a tensor that Sampan writes

# The inputs that are a layer's weights
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "BatchNormalization"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("Gemm", "MatMul", "Einsum"), (0, 1, 2)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3, 7)),
    **dict.fromkeys(("PRelu", "RMSNormalization"), (1,)),
    "Gather": (0,),
}
_STATES = dict.fromkeys(("RNN", "GRU", "LSTM"), (5, 6))
_VIEWS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
_VIEWS_AND_CUTS = (*_VIEWS, "Slice", "Split", "Tile")
_TRIANGLES = ((np.tril, 0), (np.tril, -1), (np.triu, 0), (np.triu, 1))
_MASKED = -1e4  # the least that is commonly added to the scores that attention must not see

# The constants of TorchScript, Paddle2ONNX and Sampan, and what modules usually call a buffer
_CONSTANT_NAME = re.compile(
    r"Constant(_\d+)?_output_|helper\.constant|^constant_\d+$"
    r"|(^|\.|(?<!log)_)(mean|std|var|variance|mask|eps|epsilon|inv_freq|(cos|sin)_cached)$"
)
# As PyTorch, Paddle and TensorFlow call their layers' variables
_WEIGHT_NAME = re.compile(r"(^|[._/])(weight|bias|kernel|gamma|beta|[wb]_\d+)(\b|_)|ReadVariableOp")


class _Reading(NamedTuple):
    operation: Operation
    position: int

    def is_among(self, inputs: Mapping[str, tuple[int, ...]]) -> bool:
        return self.position in inputs.get(self.operation.type, ())


@np.errstate(all="ignore")
def find_parameters(editor: Editor, model: Message) -> None:
    """Leave the graph of `model` with one learnt tensor for each parameter, and no other."""
    graph = editor.graph
    marks = {x.name: x.doc_string.decode(errors="replace") for x in model.graph.initializer}
    if marks and {PARAMETER, CONSTANT}.issuperset(marks.values()):
        graph.learn_only({name for name, mark in marks.items() if mark == PARAMETER})
    elif record := dynamo.Record.of(model.graph):
        dynamo.restore_parameters(editor, record)
    else:
        producer = model.producer_name.decode(errors="replace")
        is_pytorch = producer == "pytorch"
        # A dynamo export whose record was stripped still has its nodes' names.
        is_dynamo = is_pytorch and any(x.name.startswith("node_") for x in graph.operations)
        part_aliases(editor, is_pytorch)
        part_readers(editor, merges_silently=is_dynamo or producer == "tf2onnx")
        _Evidence(editor, producer, has_state_names=is_pytorch and not is_dynamo).decide()
        join_transposes(editor)
    # Weight decay would turn an infinity to NaN.
    graph.frozen |= {name for name, x in graph.tensors.items() if np.isinf(x).any()}


class _Evidence:
    """What a graph shows of its floats. Those of `Constant` operations come frozen."""

    def __init__(self, editor: Editor, producer: str, has_state_names: bool) -> None:
        self._graph = graph = editor.graph
        self._floats = list(filter(editor.is_float, graph.tensors))
        self._has_state_names = has_state_names  # a tensor with a name was in the state dict
        self._writes_weights_apart = producer in ("pytorch", "sampan")  # never as a Constant
        self._has_initializers = any(x not in graph.frozen for x in self._floats)
        self._makers: dict[str, Operation] = {}
        self._readings: dict[str, list[_Reading]] = defaultdict(list)  # through any views
        self._unweighted = {port.name for port in graph.inputs}  # what no layer has yet touched

        stored = {name: name for name in self._floats}  # by view
        for operation in (x for each in graphs_in(graph) for x in each.operations):
            self._makers |= dict.fromkeys(operation.outputs, operation)
            first = next(iter(operation.inputs), "")
            if operation.type in _VIEWS_AND_CUTS and first in stored:
                stored |= dict.fromkeys(filter(None, operation.outputs), stored[first])
                continue
            for position, name in enumerate(operation.inputs):
                if name in stored:
                    self._readings[stored[name]].append(_Reading(operation, position))
            if first in self._unweighted and operation.type in (*_VIEWS, "Sub", "Div", "Mul"):
                self._unweighted.update(operation.outputs)

    def decide(self) -> None:
        learnt = list(filter(self._is_learnt, self._floats))
        self._graph.learn_only(learnt)
        if self._has_state_names and (unsure := list(filter(self._may_be_buffer, learnt))):
            self._graph.doubts = dict.fromkeys(
                unsure,
                f"the ONNX file does not say whether {quoted(unsure)} were parameters or buffers, "
                "so they are learnt; freeze any buffer, or export with dynamo=True, which says so",
            )

    def _is_learnt(self, name: str) -> bool:
        array, readings = self._graph.tensors[name], self._readings[name]
        is_weight = any(x.is_among(_WEIGHTS) for x in readings)
        if _CONSTANT_NAME.search(name) or _is_mask(array) or _is_table_of_sines(array):
            return False
        if name in self._graph.frozen and self._has_initializers:
            return is_weight and not self._writes_weights_apart
        if is_weight or _WEIGHT_NAME.search(name):
            return True
        if readings and all(map(self._normalises_input, readings)):
            return False
        if self._has_state_names and name not in self._graph.frozen and not is_anonymous(name):
            return True
        if array.size == 1:
            return array.ndim > 0 and any(map(self._is_bias, readings))
        is_state = bool(readings) and all(x.is_among(_STATES) for x in readings)
        return not is_state or bool(array.any())

    def _may_be_buffer(self, name: str) -> bool:
        is_weight = any(x.is_among(_WEIGHTS) or self._is_bias(x) for x in self._readings[name])
        return not (is_weight or _WEIGHT_NAME.search(name) or is_anonymous(name))

    def _is_bias(self, reading: _Reading) -> bool:
        """Whether it is added to a product with stored weights."""
        makers = filter(None, map(self._makers.get, reading.operation.inputs))
        return reading.operation.type == "Add" and any(
            x.type in PRODUCTS and not self._graph.tensors.keys().isdisjoint(x.inputs)
            for x in makers
        )

    def _normalises_input(self, reading: _Reading) -> bool:
        """As in (x - mean) / std, or (x - mean) * factor."""
        operation, position = reading
        if position != 1 or operation.inputs[0] not in self._unweighted:
            return False
        before = self._makers.get(operation.inputs[0])
        is_centred = before is not None and before.type == "Sub"
        return operation.type in ("Sub", "Div") or (operation.type == "Mul" and is_centred)


def _is_mask(array: Array) -> bool:
    """Of two values: a triangle of ones, or zeros and a number that silences a softmax."""
    if array.ndim < 2 or not array.size or not (value := array.flat[np.argmax(array != 0)]):
        return False
    if not ((array == 0) | (array == value)).all():
        return False
    is_set = array != 0
    triangles = (cut(np.ones(array.shape[-2:], bool), n) for cut, n in _TRIANGLES)
    is_triangle = min(array.shape[-2:]) > 1 and any((is_set == x).all() for x in triangles)
    return is_triangle or float(value) <= _MASKED


def _is_table_of_sines(array: Array) -> bool:
    """Rows of positions: a sine and a cosine for each frequency, side by side or in two halves."""
    width = array.shape[-1] if array.ndim else 0
    if width < 4 or width % 2 or array.size <= width:
        return False
    squares = array.reshape(-1, width)[:64].astype(np.float64) ** 2
    pairs = squares[:, ::2] + squares[:, 1::2], sum(np.split(squares, 2, axis=1))
    return any(np.allclose(x, 1, atol=2e-3) for x in pairs)
