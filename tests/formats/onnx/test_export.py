"""Exported modules: their names and axes, what is refused, and each kind of layer and network."""

import json

import numpy as np
import pytest
from exported import Function, onnx_runtime
from helpers import EFFORT, arrays_in, assert_close

import sampan as sp
from sampan import nn, zoo
from sampan.formats import onnx
from sampan.nn import functional as F
from sampan.zoo.recurrent import RecurrentLanguageModel


@pytest.fixture
def path(tmp_path):
    pytest.importorskip("onnx", reason="install the onnx extra")
    return tmp_path / "net.onnx"


def forms(ports):
    return [(port.name, port.shape) for port in ports]


class Cell(nn.Module):
    def __init__(self):
        self.gate, self.out = nn.Linear(9, 5), nn.Linear(5, 2)

    def forward(self, x, lengths):
        def cell(state, x):
            state = state + self.gate(sp.cat([state, x], 1)).sin()
            return state, self.out(state)

        return sp.scan(cell, sp.zeros(x.shape[1], 5), x, lengths, reverse=True)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM, Cell])
def test_a_recurrence_runs_elsewhere_at_any_batch_and_length(kind, path):
    layer = kind() if kind is Cell else kind(4, 5, num_layers=2, bidirectional=True, dropout=0.5)
    module = Function(lambda x, lengths: layer(x, lengths=lengths), layer=layer)
    onnx.export(module, (sp.randn(6, 3, 4), sp.tensor([6, 2, 1])), path)
    assert layer.training
    for run in onnx_runtime(path), onnx.load(path):
        for time, lengths in (6, [6, 2, 1]), (1, [1]), (11, [0, 11, 4, 7]):
            inputs = sp.randn(time, len(lengths), 4), sp.tensor(lengths)
            assert_close(run(*inputs), module.eval()(*inputs), 1e-5)


def test_a_traced_network_compiles_once_more_for_all_sizes_and_keeps_its_weights_names():
    model = RecurrentLanguageModel(11, 8, 8, tied=True).eval()
    traced = onnx.trace(model, sp.randint(11, (5, 3)))
    assert set(traced.state_dict()) == set(model.state_dict()) - {"out.weight"}
    twin = onnx.OnnxNet.from_config(json.loads(json.dumps(traced.to_config())))
    twin.load_state_dict(traced.state_dict())
    compiled = sp.compile(twin)
    for shape in (5, 3), (7, 2), (2, 9), (30, 4):
        tokens = sp.randint(11, shape)
        assert_close(compiled(tokens), model(tokens))
    assert compiled.traces == 2
    with pytest.raises(ValueError, match=r"embedding: index.* out of range"):
        twin(sp.tensor([[-1]]))


def test_a_traced_network_learns_what_its_source_would():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)).eval()
    x = sp.randn(2, 2, 7, 7)
    traced = onnx.trace(model, x)
    for network in model, traced:
        network(x).square().sum().backward()
    grads = [{name: p.grad for name, p in each.named_parameters()} for each in (traced, model)]
    assert_close(*grads)
    with sp.no_grad():
        model[0].weight.zero_()
    assert traced.state_dict()["0.weight"].any()


def test_a_transformer_runs_elsewhere(path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    module = Function(lambda x, mask: layer(x, None, mask, is_causal=True), layer=layer)

    def inputs(batch, time):
        return sp.randn(batch, time, 8), sp.arange(time) > sp.randint(time, (batch, 1))

    onnx.export(module, inputs(2, 5), path)
    for given in inputs(1, 1), inputs(4, 9):
        assert_close(onnx_runtime(path)(*given), module(*given))


FAMILIES = ["mlp", "lenet", "convnet", "cifar_alexnet", "resnet20"]
FAMILIES += ["cifar_vgg", "resnet18", "resnet50", "resnetv2_18", "densenet121", "googlenet"]
FAMILIES += ["wide_resnet50_2", "alexnet", "vgg11_bn", "inception_v4"]


@pytest.mark.parametrize("name", FAMILIES[: None if EFFORT > 1 else 5])
def test_an_image_network_runs_elsewhere(name, path):
    design = zoo.IMAGE_NETWORKS[name]
    side = min(design.size, max(design.smallest, 32))
    network = zoo.image_network(name, 5, size=side).eval()
    for key, tensor in network.state_dict().items():  # so that no branch starts at zero
        if tensor.ndim == 1 and not key.endswith("tracked"):
            tensor.uniform_(0.5, 1) if "bias" not in key else tensor.normal_(0, 0.1)
    onnx.export(network, sp.zeros(1, design.channels, side, side), path)
    run, is_free = onnx_runtime(path), isinstance(onnx.load(path).inputs[0].shape[2], str)
    assert is_free == (name not in FAMILIES[:4])  # those flatten their last maps
    for batch, extra in (1, 0), (2, 9 * is_free):
        images = sp.randn(batch, design.channels, side + extra, side)
        with sp.no_grad():
            assert_close(run(images), [network(images)], 1e-4)


def test_names_come_from_the_call_and_free_axes_are_open():
    layer = nn.Linear(4, 2)

    def forward(features, extras, scale):
        return {"scores": layer(features) * scale + extras["offset"], "parts": (features, features)}

    net = onnx.trace(Function(forward), (sp.randn(1, 3, 4), {"offset": sp.randn(2)}, 0.5))
    assert forms(net.inputs) == [("features", ("batch", "features_1", 4)), ("extras_offset", (2,))]
    assert [port.name for port in net.outputs] == ["scores", "parts_0", "parts_1"]
    assert net.outputs[0].shape == ("batch", "features_1", 2)


def test_only_the_chosen_axes_are_open():
    axes = {"x": {0: "batch"}, "y": {0: "batch"}}
    net = onnx.trace(nn.Linear(4, 2), sp.randn(1, 3, 4), ["x"], ["y"], axes)
    assert forms([*net.inputs, *net.outputs]) == [("x", ("batch", 3, 4)), ("y", ("batch", 3, 2))]


@pytest.mark.parametrize(("limit", "traced", "other"), [(10, 4, 11), (10, 30, 10), (5000, 4, 5001)])
def test_a_branch_on_a_size_becomes_an_error_rather_than_a_wrong_answer(limit, traced, other, path):
    module = Function(lambda x: x * 2 if x.shape[0] > limit else x * 3)
    with pytest.warns(UserWarning, match=f"unless .*{limit}"):
        onnx.export(module, sp.randn(traced), path)
    for run in onnx_runtime(path), onnx.load(path):
        x = sp.randn(traced + 1)
        assert_close(arrays_in(run(x)), [module(x)])
        with pytest.raises(Exception, match="the graph needs"):
            run(sp.randn(other))


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: x[:, :8], (3, 9)),  # these agree at the size where they part
        (lambda x: x / max(4, x.shape[1]), (3, 3)),
        (lambda x: x[:, :500], (3, 501)),
        (lambda x: x.reshape(3, -1, 2) if x.shape[1] > 10 else x, (3, 12)),  # it raises at 11
        (lambda x: x * 2 if x.shape[0] > 5 and x.shape[1] > 8 else x, (6, 9)),
        (lambda x: x * 2 if x.shape[1] % 100 == 0 else x, (3, 200)),
        (lambda x: x * 2 if x.shape[0] + x.shape[1] < 3 else x, (1, 1)),
        (lambda x: x.squeeze().softmax(0), (1, 5)),
    ],
)
def test_a_branch_that_the_nearest_other_size_does_not_show(function, other, path):
    with pytest.warns(UserWarning, match="gives an error unless"):
        onnx.export(Function(function), sp.randn(3, 5), path)
    run, x = onnx_runtime(path), sp.randn(2, 6)
    assert_close(run(x), [function(x)])
    with pytest.raises(Exception, match="the graph needs"):
        run(sp.randn(other))


def test_a_branch_that_fails_at_every_size_tried_is_refused_too(path):
    module = Function(lambda x: x.view(-1, 128).cumsum(1) if x.shape[0] > 10 else x)
    onnx.export(module, sp.randn(5), path)
    with pytest.raises(Exception, match="the graph needs"):
        onnx_runtime(path)(sp.randn(128))


def test_a_branch_that_needs_three_axes_to_change(path):
    module = Function(lambda x: x * 2 if all(size > 5 for size in x.shape) else x)
    with pytest.warns(UserWarning, match="gives an error unless"):
        onnx.export(module, sp.randn(2, 3, 4), path)
    with pytest.raises(Exception, match="the graph needs"):
        onnx_runtime(path)(sp.randn(6, 6, 6))


FLATTENINGS = {
    "view(-1, n)": lambda x: x.view(-1, 6),
    "view(b, -1)": lambda x: x.view(x.size(0), -1),
    "view(b, n)": lambda x: x.view(x.shape[0], 6),
    "len": lambda x: x.reshape(len(x), -1) / len(x),
    "twice": lambda x: x.view(-1, 3, 2).transpose(1, 2).reshape(-1, 6),
    "squeeze": lambda x: x.flatten(1)[:, :, None].squeeze().relu(),
    "a comparison": lambda x: x.flatten(1) if x.shape[0] != x.shape[2] else x.view(-1, 6),
}


@pytest.mark.parametrize("batch", [1, 3, 6])
@pytest.mark.parametrize("name", FLATTENINGS)
@pytest.mark.filterwarnings("error")
def test_the_batch_stays_open_however_it_is_spelt_and_whatever_its_size(name, batch, path):
    layer = nn.Linear(6, 2)
    module = Function(lambda x: layer(FLATTENINGS[name](x)), layer=layer)
    onnx.export(module, sp.zeros(batch, 2, 3), path)
    run = onnx_runtime(path)
    for size in 1, 3, 5:
        x = sp.randn(size, 2, 3)
        assert_close(run(x), [module(x).reshape(size, 2)])


def test_a_view_fixes_no_more_than_it_must():
    net = onnx.trace(Function(lambda x: x.view(-1, 6).sum(1)), sp.zeros(4, 5, 6))
    assert forms(net.inputs) == [("x", ("x_0", "x_1", 6))]


def test_a_batch_of_one_after_the_time_is_open(path):
    layer = nn.GRU(4, 3)
    onnx.export(layer, (sp.randn(5, 1, 4), sp.randn(1, 1, 3)), path)
    inputs = sp.randn(2, 6, 4), sp.randn(1, 6, 3)
    assert_close(onnx_runtime(path)(*inputs), layer(*inputs), 1e-5)


def test_an_input_of_one_row_beside_a_batch_of_two_is_not_taken_for_the_batch():
    net = onnx.trace(Function(lambda x, row: x + row), (sp.randn(2, 3), sp.randn(1, 3)))
    assert [isinstance(x.shape[0], str) for x in net.inputs] == [True, False]


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (lambda x: x.view(4, 3), 4),
        (lambda x: sp.stack([row * n for n, row in enumerate(x)]), 4),
        (lambda x: x * 2 if x.shape[0] == 1 else x, 1),
    ],
)
def test_a_batch_that_cannot_be_open_is_fixed_aloud(function, batch, path):
    x = sp.randn(batch, 3)
    with pytest.warns(UserWarning, match=f"first axis of x is fixed.*{batch}"):
        onnx.export(Function(function), x, path)
    assert_close(onnx_runtime(path)(x), [function(x)])
    with pytest.raises(Exception, match="invalid dimensions"):
        onnx_runtime(path)(sp.randn(5, 3))


@pytest.mark.parametrize(
    ("function", "other"),
    [(lambda x, y: (x * y).mean(0), 1), (lambda x, y: x + y.sum() * (len(x) == len(y)), 2)],
)
def test_axes_that_were_traced_as_equal_must_be_equal(function, other, path):
    onnx.export(Function(function), (sp.randn(3), sp.randn(3)), path)
    for run in onnx_runtime(path), onnx.load(path):
        x, y = sp.randn(4), sp.randn(4)
        assert_close(arrays_in(run(x, y)), [function(x, y)])
        with pytest.raises(Exception, match="the graph needs"):
            run(sp.randn(other), y)


@pytest.mark.filterwarnings("error")
def test_a_table_of_positions_may_be_used_to_its_end(path):
    table = nn.Parameter(sp.randn(10))
    module = Function(lambda x: x + table[: x.shape[1]], table=table)
    onnx.export(module, sp.randn(3, 5), path)
    x = sp.randn(1, 10)
    assert_close(onnx_runtime(path)(x), [module(x)])


def counting():
    module = Function(lambda x: x + module.calls.add_(1))
    module.register_buffer("calls", sp.zeros(()))
    return module


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Function(lambda x: x + sp.randn_like(x)), {}, "draws random numbers"),
        (counting(), {}, "changes its own tensors"),
        (Function(lambda x: None), {}, "returns no tensor"),
        (Function(lambda x: sum(x)), {"dynamic_axes": {"x": [0]}}, "x_0 cannot be dynamic"),
        (nn.Linear(4, 2), {"dynamic_axes": {"input": [1]}}, "needs it to be 4"),
        (nn.Linear(4, 2), {"dynamic_axes": {"inpt": [0]}}, "did you mean 'input'"),
        (nn.Linear(4, 2), {"dynamic_axes": {"input": [2]}}, "has no axis 2"),
        (nn.Linear(4, 2), {"dynamic_axes": {"input": {0: "n", 1: "n"}}}, "different names"),
        (nn.Linear(4, 2), {"input_names": ["a", "b"]}, "at most 1"),
        (nn.Linear(4, 2), {"output_names": ["weight"]}, "two values are called 'weight'"),
    ],
)
def test_what_cannot_be_exported_is_refused(module, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        onnx.export(module, sp.randn(3, 4), tmp_path / "net.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_primitive_without_an_operator_is_named():
    def saliency(x):
        with sp.enable_grad():
            x = x.clone().requires_grad_()
            return sp.autograd.grad(F.max_pool2d(x, 2).sum(), x)

    with pytest.raises(ValueError, match=r"no operator for .*'unpool'"):
        onnx.trace(Function(saliency), sp.randn(2, 2, 4, 4))


def test_an_imported_network_is_written_back_with_its_new_weights(path):
    onnx.export(nn.Linear(4, 2), sp.randn(3, 4), path)
    net = onnx.load(path)
    nn.init.zeros_(dict(net.named_parameters())["weight"])
    onnx.export(net, (), path)
    assert_close(onnx_runtime(path)(sp.randn(1, 4)), [net.state_dict()["bias"][None]])


def test_weights_come_from_any_device_in_their_own_type(device, path):
    layer, x = nn.Linear(4, 2).half().to(device), sp.randn(3, 4).half()
    onnx.export(layer, x.to(device), path)
    (result,) = onnx_runtime(path)(x)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, layer(x).detach().cpu().numpy(), atol=2e-3)
