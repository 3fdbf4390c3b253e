import numpy as np
import pytest

import sampan as sp
from sampan import nn
from sampan.formats.onnx import OnnxNet
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.inspection.outline import of_example, of_net
from sampan.nn.net.interface import Port
from sampan.tasks.task import Example

pytestmark = pytest.mark.on_numpy


def rows(layers):
    return [(x.name, x.type, x.sources, x.shapes, x.parameters) for x in layers]


class Tangled(nn.Module):
    """A residual sum, a layer used twice, a tie, a scan, a loose weight and an idle layer."""

    def __init__(self):
        self.embed = nn.Embedding(7, 4)
        self.drop = nn.Dropout()
        self.cell = nn.GRUCell(4, 4)
        self.out = nn.Linear(4, 7)
        self.out.weight = self.embed.weight
        self.idle = nn.Linear(1, 1)
        self.gain = nn.Parameter(sp.ones(7))

    def forward(self, tokens, start):
        x = self.drop(self.embed(tokens))
        _, states = sp.scan(lambda h, step: (self.cell(step, h),) * 2, start, x)
        return self.out(self.drop((states + x).relu()).flatten(0, 1)) * self.gain


def test_any_module_is_outlined_from_a_trace():
    module = Tangled()
    inputs = {"tokens": (sp.int64, ("time", "batch")), "start": (sp.float32, ("batch", 4))}
    layers = of_example(Example.of(module, inputs, ["scores"])).layers
    sequence, flat = [("time", "batch", 4)], [(None, 7)]
    assert rows(layers) == [
        ("tokens", "input", [], [("time", "batch")], 0),
        ("start", "input", [], [("batch", 4)], 0),
        ("embed", "Embedding", [0], sequence, 28),
        ("drop", "Dropout", [2], sequence, 0),
        ("cell", "GRUCell", [3, 1], [("batch", 4)], 120),
        ("", "add", [4, 3], sequence, 0),
        ("", "relu", [5], sequence, 0),
        ("drop", "Dropout", [6], sequence, 0),
        ("out", "Linear", [7], flat, 7),
        ("network", "Tangled", [], [], 7),
        ("", "multiply", [8, 9], flat, 0),
        ("idle", "Linear", [], [], 2),
        ("scores", "output", [10], flat, 0),
    ]
    assert [x.name for x in layers if x.in_loop] == ["cell"]
    assert module.training
    assert "forward" not in vars(module.embed)


def test_onnx_inputs_whose_open_axes_must_agree_but_have_no_names():
    inputs = [Port(name, np.dtype("f4"), (None, 3)) for name in "ab"]
    graph = OperatorGraph(17, inputs, [Port("y")], [Operation("Add", ("a", "b"), ("y",))])
    assert of_net(OnnxNet(graph)).layers[-1].shapes == [("b_0", 3)]


def test_an_onnx_graph():
    def outline(last):
        operations = [Operation("MatMul", ("x", "w"), ("h",), name="dense"), last]
        ports = [Port("x", np.dtype("f4"), ("n", None, 3))], [Port("y")]
        graph = OperatorGraph(17, *ports, operations, {"w": np.ones((3, 2), "f4")})
        return rows(of_net(OnnxNet(graph)).layers)

    assert outline(Operation("Concat", ("h", "x"), ("y",), {"axis": 2})) == [
        ("x", "input", [], [("n", "x_1", 3)], 0),
        ("dense", "MatMul", [0], [("n", "x_1", 2)], 6),
        ("y", "Concat", [1, 0], [("n", "x_1", 5)], 0),
        ("y", "output", [2], [("n", "x_1", 5)], 0),
    ]
    assert outline(Operation("NonZero", ("h",), ("y",)))[2] == ("y", "NonZero", [1], [None], 0)
