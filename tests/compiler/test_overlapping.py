"""Where starts and waits lie in a training step's program."""

import re

import pytest

import sampan as sp
from sampan import nn, optim
from sampan.compiler.pipeline import compile_graph
from sampan.compiler.program import Target, list_program, walk
from sampan.core.deferred.programs import backend_at
from sampan.distributed import Group
from sampan.distributed.collectives import replicated, start_sum
from sampan.nn import functional as F

CPU = Target(panel_bytes=64, has_epilogues=True, max_parameters=256, splits_loops=True)


@pytest.fixture
def listing(monkeypatch):
    """The lines of a function's program, for which no kernel is built."""

    class Listed:
        def __init__(self, graph, captured, written, mixed):
            self.program = compile_graph(graph, written, CPU, mixed)

        def describe(self, kernels):
            return list_program(self.program, dict.fromkeys(walk(self.program.steps), "k"))

    monkeypatch.setattr(backend_at(None), "load", Listed)
    return lambda function, *x: sp.compile(function).program(*x).replace("k: ", "").splitlines()


def training_step(forward, buckets):
    optimizer = optim.Adam([x for bucket in buckets for x in bucket])

    def step(x, y):
        F.cross_entropy(forward(x), y).backward()
        sums = [start_sum([x.grad * 0.5 for x in bucket], Group()) for bucket in buckets]
        for bucket, started in zip(buckets, sums, strict=True):
            for parameter, grad in zip(bucket, started.wait(), strict=True):
                parameter.grad = grad
        optimizer.step()
        optimizer.zero_grad()

    return step


def outline(lines, pattern):
    return [found[0] for line in lines if (found := re.match(pattern, line))]


def test_each_layer_of_an_mlp_is_exchanged_during_the_backward_pass_of_the_others(listing):
    layers = [nn.Linear(10, 20), nn.Linear(20, 30), nn.Linear(30, 40)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    step = training_step(model, [list(layer.parameters()) for layer in layers[::-1]])
    lines = listing(step, sp.ones(7, 10), sp.zeros(7, dtype=sp.int64))
    assert outline(lines, r"matmul \(.*?\) @ \(.*?\)|start|wait")[3:] == [
        *("matmul (40, 7) @ (7, 30)", "start"),
        *("matmul (7, 40) @ (40, 30)", "matmul (30, 7) @ (7, 20)", "start"),
        *("matmul (7, 30) @ (30, 20)", "matmul (20, 7) @ (7, 10)", "start"),
        *["wait"] * 3,
    ]

    # A weight's gradient is computed in its bucket, summed there, and read there by the optimizer.
    assert not outline(lines, "copy")
    (bucket,) = re.findall(r"start all-reduce \(1240\)  \[(t\d+) -> \1\]", "\n".join(lines))
    (product,) = outline(lines, r"matmul \(40, 7\).*")
    (update,) = outline(lines, r".*sqrt.*\(40, 30\).*")
    assert product.endswith(f"-> {bucket}]")
    assert bucket in re.findall(r"t\d+", update.partition("->")[0])


def test_an_lstms_second_layer_is_exchanged_during_the_backward_loop_of_its_first(listing):
    lstm, out = nn.LSTM(4, 8, num_layers=2), nn.Linear(8, 3)
    layers = [[x for name, x in lstm.named_parameters() if f"l{n}" in name] for n in (1, 0)]
    step = training_step(lambda x: out(lstm(x)[0]).flatten(0, 1), [[*out.parameters()], *layers])
    lines = listing(step, sp.ones(5, 6, 4), sp.zeros(30, dtype=sp.int64))
    order = "for for start for start for start wait wait wait"
    assert outline(lines, "for|start|wait") == order.split()
    assert all("on any of" in line for line in outline(lines, "for.*"))  # threads still share rows


def test_a_weights_gradient_fills_the_wait_for_its_inputs(listing):
    class Pair(Group):
        def __init__(self):
            self.rank, self.size = 0, 2

    first, second = nn.Linear(10, 20, bias=False), nn.Linear(20, 30, bias=False)

    def step(x):
        second(replicated(first(x), Pair())).tanh().sum().backward()

    assert outline(listing(step, sp.ones(7, 10)), r"matmul \(.*?\)|start|wait")[2:] == [
        *("matmul (7, 30)", "start", "matmul (30, 7)", "wait", "matmul (20, 7)"),
    ]
