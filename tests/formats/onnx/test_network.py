"""`OnnxNet` as a module: its calls, its weights, training, and its description as JSON."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_same
from onnx_suite import floats, imported, model_of

import sampan as sp
from sampan import optim
from sampan.formats.onnx import OnnxNet, trace
from sampan.formats.onnx.network import net_of
from sampan.formats.onnx.registry import operator_names
from sampan.nn import functional as F
from sampan.nn.net.interface import Port, graph_of, shapes_of

pytest.importorskip("onnx", reason="it writes the models; install the onnx extra")

CLASSIFIER = """(float[n, 2, 6, 6] x) => (float[n, 3] scores) <float gain = {1.5}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, w)
    b = BatchNormalization(a, scale, shift, mean, training)
    hidden = Relu(b)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(hidden)
    s = Shape<end = 1>(c) rest = Constant<value_ints = [-1]>() flat = Concat<axis = 0>(s, rest)
    d = Reshape(c, flat)
    e = Gemm<transB = 1>(d, out, bias)
    scores = Mul(e, gain)
}"""


@pytest.fixture
def net():
    """One of its buffers has the name of a module's own attribute."""
    shapes = {"w": (4, 2, 3, 3), "scale": (4,), "shift": (4,), "mean": (4,), "out": (3, 36)}
    weights = {name: floats(*shape) / 3 for name, shape in shapes.items()}
    return imported(model_of(CLASSIFIER, **weights, bias=floats(3), training=np.ones(4, "f")))


def test_weights_keep_their_names_and_statistics_are_not_learnt(net):
    assert list(dict(net.named_parameters())) == ["w", "scale", "shift", "out", "bias"]
    assert list(dict(net.named_buffers())) == ["mean", "training"]
    assert net.training is False


def test_training_matches_pytorch(net, mode, torch):
    theirs = {name: torch.tensor(x.numpy()) for name, x in net.state_dict().items()}
    learnt = [theirs[name].requires_grad_() for name, _ in net.named_parameters()]
    optimizer, other = optim.SGD(net.parameters(), lr=0.05), torch.optim.SGD(learnt, lr=0.05)

    def expected(x, training):
        w, scale, shift, mean, out, bias, variance = theirs.values()
        x = torch.conv2d(torch.tensor(x), w, padding=1)
        x = torch.nn.functional.batch_norm(x, mean, variance, scale, shift, training)
        return (torch.max_pool2d(x.relu(), 2).flatten(1) @ out.T + bias) * 1.5

    @mode
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    net.train()
    for _ in range(3):
        x, labels = floats(5, 2, 6, 6), sp.randint(3, [5])
        other.zero_grad()
        loss = torch.nn.functional.cross_entropy(expected(x, True), torch.tensor(labels.numpy()))
        loss.backward()
        other.step()
        assert_close(step(sp.tensor(x), labels), loss)
    assert_close(net.state_dict(), theirs)
    assert_close(net.eval()(sp.tensor(x)), expected(x, False))
    assert_same(net.graph.tensors["w"], net.state_dict()["w"])


@pytest.mark.parametrize(
    "sharing",
    [
        """var = Identity(ones) mean = Identity(zeros) gain = Identity(ones)
        b = BatchNormalization(x, ones, zeros, mean, var) y = Mul(b, gain)""",
        "y = BatchNormalization(x, ones, zeros, zeros, ones)",
    ],
    ids=["through Identity", "directly"],
)
@pytest.mark.on_numpy
def test_equal_vectors_that_an_exporter_merged_train_apart(sharing, mode):
    text = f"(float[n, 3] x) => (float[] y) {{ {sharing} }}"
    net = imported(model_of(text, ones=np.ones(3, "f"), zeros=np.zeros(3, "f"))).train()
    x = sp.randn(8, 3) * 3 + 5
    assert_close(mode(net)(x), F.batch_norm(x, None, None, training=True))
    learnt = dict(net.named_parameters())
    assert learnt.keys() == {"ones", "zeros", *(["gain"] if "gain" in sharing else [])}
    assert_same([learnt["ones"], learnt["zeros"]], [sp.ones(3), sp.zeros(3)])
    statistics = sorted((x for _, x in net.named_buffers()), key=lambda x: x.sum().item())
    assert_close(statistics, [0.1 * x.mean(0), 0.9 + 0.1 * x.var(0)])


def test_copies_of_a_vector_are_counted_before_they_are_made():
    copies = " ".join(f"w{n} = Identity(w)" for n in range(2000))
    model = model_of(f"() => (float[] w0) {{ {copies} }}", w=np.ones(10_000, "f"))
    with pytest.raises(ValueError, match="shared tensors come to more than"):
        imported(model)


def test_a_mask_of_infinities_is_not_learnt():
    mask = np.triu(np.full((20, 20), -np.inf, "f"), 1)
    text = "(float[20, 20] x) => (float[] y) { s = Add(x, mask) y = Softmax(s) }"
    net = imported(model_of(text, mask=mask))
    for each in net, OnnxNet.from_config(net.to_config()):
        assert (list(each.parameters()), list(each.state_dict())) == ([], ["mask"])


@pytest.mark.on_numpy
def test_the_logarithm_of_a_sum_of_powers_keeps_its_digits(mode):
    text = """(float[n, 2] x) => (float[] y, float[] s) <int64[1] axes = {1}> {
        e = Exp(x) s = ReduceSum<keepdims = 0>(e, axes) y = Log(s) }"""
    net, rows = imported(model_of(text)), np.array([[0, -30], [200, 200], [-200, -201]], "f")
    x = sp.tensor(rows, requires_grad=True)

    @mode
    def run(x):
        y, total = net(x)
        return y, total, sp.autograd.grad(y.sum(), [x])[0]

    y, total, slope = run(x)
    np.testing.assert_allclose(y.detach().numpy(), np.logaddexp(*rows.T), rtol=1e-6)
    assert_close([total[0], slope], [np.float32(1), x.softmax(1)])


@pytest.mark.on_numpy
def test_an_index_out_of_range_is_an_index_error(mode):
    text = "(int64[n] ids) => (float[] y) { y = Gather(table, ids) }"
    run = mode(imported(model_of(text, table=floats(5, 2))))
    with pytest.raises(IndexError, match="index 7 is out of range for size 5"):
        run(sp.tensor([1, 7]))


def test_a_choice_that_broadcasts_to_a_vast_result_is_refused_before_it_is_made():
    text = """(float[n] x) => (float[] y) <int64[1] one = {1}, int64[2] two = {1, 2}> {
        a = Unsqueeze(x, one) b = Unsqueeze(x, two) c = IsNaN(x) y = Where(c, a, b) }"""
    with pytest.raises(ValueError, match=r"Where 'y'.*beyond the limit"):
        imported(model_of(text))(sp.zeros(100_000))


@pytest.mark.on_numpy
def test_gradients_reach_the_weights_of_an_lstm_as_in_pytorch(mode, torch):
    layer, x = torch.nn.LSTM(2, 3), floats(4, 5, 2)

    def reordered(parameters):  # PyTorch's gates are i, f, c, o and ONNX's i, o, f, c
        w, r, *biases = (
            p.detach().unflatten(0, (4, 3))[[0, 3, 1, 2]].flatten(0, 1)[None] for p in parameters
        )
        return {"w": w.numpy(), "r": r.numpy(), "b": torch.cat(biases, 1).numpy()}

    text = "(float[t, n, 2] x) => (float[] y) { y = LSTM<hidden_size = 3>(x, w, r, b) }"
    net = imported(model_of(text, **reordered(layer.parameters())))
    mode(lambda x: net(x).square().sum().backward())(sp.tensor(x))
    layer(torch.tensor(x))[0].square().sum().backward()
    grads = {name: p.grad for name, p in net.named_parameters()}
    assert_close(grads, reordered(p.grad for p in layer.parameters()))


@pytest.mark.on_numpy
def test_a_compiled_network_follows_its_mode():
    net = imported(model_of("(float[n] x) => (float[n] y) { y = Dropout(x) }"))
    run, ones = sp.compile(net), sp.ones(100)
    assert_same(run(ones), ones)
    net.train()
    assert set(run(ones).tolist()) == {0, 2}


@pytest.mark.on_numpy
def test_converting_replaces_buffers_and_a_compiled_call_sees_it(net):
    run, x = sp.compile(net), sp.randn(2, 2, 6, 6)
    before = run(x)
    net.double()
    assert {x.dtype for x in net.state_dict().values()} == {sp.float64}
    assert net.training is False
    assert_close(run(x.double()).float(), before)


def test_inner_values_and_inputs_by_name(net):
    x = sp.randn(2, 2, 6, 6)
    hidden, shape, scores = net(x=x, outputs=["hidden", "flat", "scores"])
    assert_same([hidden, shape, scores], [net(x, outputs="b").relu(), np.array([2, -1]), net(x)])


def test_wrong_calls_are_explained(net):
    x = sp.randn(2, 2, 6, 6)
    for call, message in [
        (lambda: net(), "need the input 'x'"),
        (lambda: net(x, x), "got 2 inputs"),
        (lambda: net(x, x=x), "given twice"),
        (lambda: net(y=x), "no input 'y'"),
        (lambda: net(x.numpy()), "must be a tensor"),
        (lambda: net(x.long()), "must be float32, not int64"),
        (lambda: net(x[0]), r"shape \(2, 6, 6\), expected \(n, 2, 6, 6\)"),
        (lambda: net(x, outputs="hiden"), "no value 'hiden'.*hidden"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_description_and_the_weights_restore_a_network(net):
    config = json.loads(json.dumps(net.to_config(), allow_nan=False))
    assert config["tensors"]["w"] == {"dtype": "float32", "shape": [4, 2, 3, 3]}
    restored, x = OnnxNet.from_config(config), sp.randn(2, 2, 6, 6)
    restored.load_state_dict(net.state_dict())
    assert_same(restored(x), net(x))
    assert restored.to_config() == config
    assert dict(restored.named_parameters()).keys() == dict(net.named_parameters()).keys()


@pytest.mark.on_numpy
@pytest.mark.parametrize("kind", ["FeedForwardNet", "OnnxNet"])
def test_both_kinds_of_network_have_one_interface(kind):
    layers, x = [{"name": "y", "type": "Linear", "out_features": 2}], sp.randn(4, 3)
    net = sp.FeedForwardNet([{"name": "x", "shape": ["batch", 3]}], layers)
    if kind == "OnnxNet":
        net = trace(net, x, ["x"], ["y"], {"x": {0: "batch"}})
    graph = graph_of(net)
    assert graph.kind == kind
    assert graph.inputs == [Port("x", np.dtype("float32"), ("batch", 3))]
    assert graph.outputs == [Port("y", np.dtype("float32"), ("batch", 2))]
    assert {x for step in graph.steps for x in step.tensors} == set(net.parameters())
    assert shapes_of(net)[graph.steps[-1].outputs[0]] == ("batch", 2)

    restored = net_of(graph.kind, json.loads(json.dumps(net.to_config())))
    restored.load_state_dict(net.state_dict())
    assert_same(restored(x=x, outputs=["y"]), (net(x),))
    with pytest.raises(ValueError, match="unknown kind 'Sequential'"):
        net_of("Sequential", {})


def test_a_description_holds_nested_graphs_and_infinities():
    text = """(float[t, 2] x) => (float[] y) { y = Scan<num_scan_inputs = 1,
        body = cell (float[2] a) => (float[2] b) { b = Max(a, low) }>(x) }"""
    net, x = imported(model_of(text, low=np.array(-np.inf, "f"))), sp.randn(3, 2)
    restored = OnnxNet.from_config(json.loads(json.dumps(net.to_config(), allow_nan=False)))
    assert_same(restored(x), x)


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text(encoding="utf-8")
    table = manual.partition("| Family | Operators |\n| --- | --- |\n")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines() for name in row.split("|")[2].strip().split(", ")]
    assert sorted(listed) == sorted(["Constant", *operator_names()])


def test_settings_and_constants_are_not_learnt():
    text = """(float[1, 1, 2, 2] x) => (float[] y) {
        scales = Concat<axis = 0>(kept, grown) large = Resize(x, "", scales)
        c = Constant<value = float[1] {2.0}>() scaled = Mul(large, c) y = Add(scaled, bias) }"""
    ones = np.ones(2, "f")
    net = imported(model_of(text, kept=ones, grown=2 * ones, bias=ones[:1]))
    assert list(net.state_dict()) == ["bias"]
    assert net.can_compile


def test_the_sign_of_nan_is_nan():
    net = imported(model_of("(float[n] x) => (float[n] y) { y = Sign(x) }"))
    np.testing.assert_array_equal(net(sp.tensor([np.nan, -2.0])).numpy(), [np.nan, -1])
