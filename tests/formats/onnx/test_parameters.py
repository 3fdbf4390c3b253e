"""An imported network learns the parameters of its original, and nothing else."""

import json
import math
import warnings

import numpy as np
import pytest
from exported import Function
from helpers import assert_close, assert_same
from onnx_suite import floats, imported, model_of

import sampan as sp
from sampan import nn, optim
from sampan.formats import onnx
from sampan.formats.onnx import OnnxNet

library = pytest.importorskip("onnx", reason="it writes the models; install the onnx extra")

EXPORTERS = {
    "torchscript": {"dynamo": False},
    "torchscript-unfolded": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"verbose": False},
    "dynamo-unoptimized": {"verbose": False, "optimize": False},
}


def module_of(torch, forward, buffers=(), **members):
    class Net(torch.nn.Module):
        def forward(self, x):
            return forward(self, x)

    net = Net()
    for name, member in members.items():
        if name in buffers:
            net.register_buffer(name, member)
        else:
            setattr(net, name, torch.nn.Parameter(member) if torch.is_tensor(member) else member)
    return net


def encoder(torch):
    """Its two layers start as copies, and its norms as ones and zeros."""
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 5, 8)


def trained_encoder(torch):
    net, x = encoder(torch)
    for parameter in net.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return net, x


def decoder(torch):
    """With a tied output layer, a table of sines and a mask."""

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions[:5]
        for layer in self.layers:
            x = layer(x, x.tanh(), self.causal)
        return self.out(x * self.temperature)

    layer = torch.nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    angles = torch.arange(7.0)[:, None] / 10 ** torch.arange(4.0)
    net = module_of(
        torch,
        forward,
        buffers=("positions", "causal"),
        embed=torch.nn.Embedding(11, 8),
        positions=torch.stack([angles.sin(), angles.cos()], 2).flatten(1),
        causal=torch.full((5, 5), -1e9).triu(1),
        layers=torch.nn.TransformerDecoder(layer, 2).layers,
        temperature=torch.tensor(0.5),
        out=torch.nn.Linear(8, 11, bias=False),
    )
    net.out.weight = net.embed.weight
    return net, torch.randint(11, (2, 5))


def vision(torch):
    """With a normalised input, norms without weights, layer scales and a layer used twice."""

    def forward(self, images):
        x = self.patch((images - self.centre) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1))
        x = self.group(self.plain(self.batch(self.act(x.flatten(2)))) * self.gamma_1.view(1, -1, 1))
        x = (x.tanh() * self.gamma_2.view(1, -1, 1)).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        for _ in range(2):
            x = self.norm(self.twice(x)).tanh()
        return self.out(self.bare(x).sum(1) / math.sqrt(8))

    layers = torch.nn
    net = module_of(
        torch,
        forward,
        buffers=("centre",),
        centre=torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1),
        patch=layers.Conv2d(3, 8, 2, 2),
        act=layers.PReLU(8),
        batch=layers.BatchNorm1d(8),
        plain=layers.BatchNorm1d(8, affine=False),
        group=layers.GroupNorm(8, 8),
        gamma_1=torch.full((8,), 0.5),
        gamma_2=torch.full((8,), 0.5),
        token=torch.zeros(1, 1, 8),
        twice=layers.Linear(8, 8),
        norm=layers.LayerNorm(8),
        bare=layers.LayerNorm(8, elementwise_affine=False),
        out=layers.Linear(8, 2),
    )
    for layer in net.patch, net.out:
        layers.init.zeros_(layer.bias)
    return net, torch.randn(2, 3, 4, 4)


def recurrent(torch):
    def forward(self, x):
        value, gate = self.gru(self.gru(self.lstm(x)[0])[0])[0].chunk(2, -1)
        return value * gate.sigmoid()

    net = module_of(torch, forward, lstm=torch.nn.LSTM(4, 4, 2), gru=torch.nn.GRU(4, 4))
    for name, parameter in net.named_parameters():
        if "bias" in name:
            torch.nn.init.zeros_(parameter)
    return net, torch.randn(5, 2, 4)


def loaded(torch, original, x, exporter, folder):
    if exporter.startswith("dynamo"):
        pytest.importorskip("onnxscript", reason="it exports; install the peers extra")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original.eval(), (x,), folder / "net.onnx", **EXPORTERS[exporter])
    return onnx.load(folder / "net.onnx")


def descend(net, optimizer, x, target):
    for _ in range(2):
        optimizer.zero_grad()
        ((net(x) - target) ** 2).mean().backward()
        optimizer.step()
    return net(x)


def size_of(net):
    return sum(x.numel() for x in net.parameters())


def pairs_of_networks_and_exporters():
    for make in encoder, trained_encoder, decoder, vision, recurrent:
        for name in EXPORTERS:
            is_quick = name == "torchscript"
            if name.endswith(("unfolded", "unoptimized")) and "encoder" in make.__name__:
                continue
            yield pytest.param(make, name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("make", "exporter"), list(pairs_of_networks_and_exporters()))
def test_a_network_from_pytorch_takes_the_steps_of_its_original(make, exporter, torch, tmp_path):
    torch.manual_seed(0)
    original, x = make(torch)
    net, target = loaded(torch, original, x, exporter, tmp_path), torch.randn_like(original(x))
    assert size_of(net) == size_of(original)
    if exporter.startswith("dynamo"):
        with warnings.catch_warnings(action="error"):
            net.train().eval()
    inputs = sp.tensor(x.numpy()), sp.tensor(target.numpy())
    assert_close(
        descend(net, optim.SGD(net.parameters(), lr=0.1), *inputs),
        descend(original, torch.optim.SGD(original.parameters(), lr=0.1), x, target),
        1e-4,
    )


def gated(torch):
    """Nothing but a record tells its parameter from its buffer."""
    members = {"shift": torch.randn(3), "offset": torch.randn(3), "log_gain": torch.tensor(0.5)}

    def forward(self, x):
        return ((x + self.shift).tanh() + self.offset) * self.log_gain.exp()

    return module_of(torch, forward, ("offset",), **members), torch.randn(2, 3)


def test_what_torchscript_leaves_open_is_named_until_it_is_settled(torch, tmp_path):
    with pytest.warns(UserWarning, match="does not say whether .*'offset'"):
        loaded(torch, *gated(torch), "torchscript", tmp_path).train()
    with warnings.catch_warnings(action="error"):
        onnx.load(tmp_path / "net.onnx").requires_grad_(False).train()


@pytest.mark.slow
def test_a_parameter_that_dynamo_folded_away_is_named(torch, tmp_path):
    net = loaded(torch, *gated(torch), "dynamo", tmp_path)
    assert size_of(net) == 4
    with pytest.warns(UserWarning, match=r"parameters \['log_gain'\].*optimize=False"):
        net.train()


def learnt_in(text, producer="", constants=None, **initializers):
    model = model_of(text, **initializers)
    model.producer_name = producer
    for name, array in (constants or {}).items():
        value = library.numpy_helper.from_array(np.asarray(array, "f"))
        model.graph.node.insert(0, library.helper.make_node("Constant", [], [name], value=value))
    return dict(imported(model).named_parameters())


@pytest.mark.parametrize("as_constants", [False, True])
def test_weights_are_told_from_constants_however_they_are_stored(as_constants):
    text = """(float[n, 4, 4] x) => (float[] y) {
        a = Sub(x, centre) b = Div(a, spread) c = Add(b, sines) d = MatMul(c, w) e = Add(d, shift)
        f = Mul(e, factor) g = Add(f, hidden) h = Mul(g, lower) i = PRelu(h, slope)
        j = Mul(i, layer_scale) k = Add(j, tiny) l = MatMul(k, last) y = Add(l, intercept) }"""
    angles = np.arange(4)[:, None] / [1, 100]
    weights = {"w": floats(4, 4), "shift": floats(4), "slope": [0.25], "layer_scale": floats(4)}
    weights |= {"last": floats(4, 1), "intercept": [0]}
    others = {"centre": floats(4), "spread": floats(4), "factor": [0.5], "tiny": [1e-5]}
    others |= {"hidden": np.triu(np.full((4, 4), -1e4), 1), "lower": np.tri(4)}
    others["sines"] = np.hstack([np.sin(angles), np.cos(angles)])
    tensors = {name: np.asarray(x, "f") for name, x in (weights | others).items()}
    learnt = learnt_in(text, constants=tensors) if as_constants else learnt_in(text, **tensors)
    assert learnt.keys() == weights.keys()


def test_paddles_statistics_and_helpers_are_not_learnt_and_its_shared_bias_stays_shared():
    text = """(float[n, 3, 2] x) => (float[] y) {
        a = BatchNormalization(x, "bn.w_0", "bn.b_0", "bn.w_1", "bn.w_2")
        b = InstanceNormalization(a, "helper.constant.0", "helper.constant.1")
        c = Identity("fc.b_0") d = Add(b, c) y = Add(d, "fc.b_0") }"""
    ones = ["bn.w_0", "bn.b_0", "bn.w_1", "bn.w_2", "helper.constant.0", "helper.constant.1"]
    constants = {**dict.fromkeys(ones, np.ones(3)), "fc.b_0": np.zeros(2)}
    assert learnt_in(text, "Paddle2ONNX", constants).keys() == {"bn.w_0", "bn.b_0", "fc.b_0"}


@pytest.mark.parametrize(
    ("producer", "second", "size"), [("tf2onnx", "v", 24), ("tf2onnx", "w", 12), ("", "v", 21)]
)
def test_a_bias_that_tf2onnx_merged_is_parted_between_different_layers(producer, second, size):
    text = f"""(float[n, 3] x) => (float[] y) {{
        a = MatMul(x, w) b = Add(a, zeros) c = MatMul(b, {second}) y = Add(c, zeros) }}"""
    matrices = {name: floats(3, 3) for name in {"w", second}}
    learnt = learnt_in(text, producer, **matrices, zeros=np.zeros(3, "f"))
    assert sum(x.numel() for x in learnt.values()) == size


def test_weights_that_only_resemble_constants_are_learnt():
    text = "(float[n, 2] x) => (float[] y) { a = MatMul(x, turn) y = Add(a, log_std) }"
    assert len(learnt_in(text, turn=np.eye(2, dtype="f"), log_std=floats(2))) == 2


def test_matrices_that_only_start_alike_are_not_tied():
    text = "(float[n, 3] x) => (float[] y) { a = MatMul(x, u) y = MatMul(a, v) }"
    assert len(learnt_in(text, u=np.zeros((3, 2), "f"), v=np.zeros((2, 3), "f"))) == 2
    assert len(learnt_in(text, u=np.eye(3, dtype="f"), v=np.eye(3, dtype="f"))) == 2


def test_sampans_own_files_keep_what_is_learnt_through_every_form(tmp_path):
    def forward(x):
        x = module.norm(module.frozen(x - module.mean)) + module.weight + sp.arange(100.0).sin()
        return x * module.gain.exp()

    module = Function(forward, frozen=nn.Linear(3, 100), norm=nn.BatchNorm1d(100)).eval()
    module.frozen.requires_grad_(False)
    module.mean, module.gain = nn.Parameter(sp.randn(3)), nn.Parameter(sp.tensor(0.5))
    module.register_buffer("weight", sp.randn(100))
    x = sp.randn(2, 3)
    onnx.export(module, x, tmp_path / "first.onnx")
    net = onnx.load(tmp_path / "first.onnx")
    onnx.export(net, (), tmp_path / "second.onnx")
    restored = OnnxNet.from_config(json.loads(json.dumps(net.to_config())))
    restored.load_state_dict(net.state_dict())
    module(x).square().sum().backward()
    expected = {name: p.grad for name, p in module.named_parameters() if p.requires_grad}
    for each in net, restored, onnx.load(tmp_path / "second.onnx"), onnx.trace(module, x):
        each(x).square().sum().backward()
        grads = {name: p.grad for name, p in each.named_parameters()}
        assert grads.keys() == expected.keys()
        assert_close([grads[name] for name in expected], list(expected.values()), 1e-4)


def test_a_stored_description_keeps_its_own_choice_of_what_is_learnt():
    """The first release learnt every initializer with axes, and none without."""
    config = {
        "opset": 18,
        "inputs": [{"name": "x", "dtype": "float32", "shape": [2]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": [2]}],
        "operations": [
            {"type": kind, "name": "", "inputs": inputs, "outputs": [output], "attributes": {}}
            for kind, inputs, output in [("Sub", ["x", "mean"], "a"), ("Mul", ["a", "gain"], "y")]
        ],
        "tensors": {
            "gain": {"dtype": "float32", "shape": [], "elements": [3.0]},
            "mean": {"dtype": "float32", "shape": [2]},
        },
        "frozen": [],
    }
    net = OnnxNet.from_config(config)
    net.load_state_dict({"mean": sp.ones(2)})
    assert_same(net(sp.zeros(2)), sp.full((2,), -3.0))
    assert net.to_config() == config
