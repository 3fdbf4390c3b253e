"""FeedForwardNet against the same networks written by hand, and on faulty descriptions."""

import copy
import json
import re
import tracemalloc

import numpy as np
import pytest
from helpers import assert_close, assert_same
from twins import differentiated

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F

RNG = np.random.default_rng(0)
X = {"name": "x", "shape": ["batch", 6]}
IMAGE = {"name": "image", "shape": ["batch", 3, 8, 8]}
SEQUENCE = {"name": "x", "shape": ["time", "batch", 6]}


def layer(name, type, inputs=None, **settings):
    return {"name": name, "type": type, **({"inputs": inputs} if inputs else {}), **settings}


BRANCHED = {
    "inputs": [X, {"name": "ids", "shape": ["batch"], "dtype": "int64"}],
    "layers": [
        layer("hidden", "Linear", "x", out_features=8),
        layer("cut", "Split", split_size=[3, 5], outputs=["left", "right"]),
        layer("embed", "Embedding", "ids", num_embeddings=7, embedding_dim=3),
        layer("sum", "Add", ["left", "embed"]),
        layer("part", "Slice", "right", start=1),
        layer("joined", "Concat", ["sum", "part"]),
        layer("norm", "LayerNorm"),
        layer("scores", "Linear", out_features=2),
        layer("side", "Tanh", "right"),
    ],
    "outputs": ["scores", "side"],
}


def branched_by_hand(library):
    class Branched(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = library.nn.Linear(6, 8)
            self.embed = library.nn.Embedding(7, 3)
            self.norm = library.nn.LayerNorm(7)
            self.scores = library.nn.Linear(7, 2)

        def forward(self, x, ids):
            left, right = self.hidden(x).split([3, 5], 1)
            joined = library.cat([left + self.embed(ids), right[:, 1:]], 1)
            return [self.scores(self.norm(joined)), right.tanh()]

    return Branched()


def branched_inputs(batch=4):
    return RNG.standard_normal((batch, 6), np.float32), RNG.integers(7, size=batch)


def assert_matches(torch, mode, net, peer, arrays):
    peer.load_state_dict({name: torch.tensor(x.numpy()) for name, x in net.state_dict().items()})

    def listed(*inputs):
        results = net(*inputs)
        return list(results) if isinstance(results, tuple) else results

    assert_close(
        differentiated(sp, listed, arrays, net.parameters(), mode),
        differentiated(torch, peer, arrays, peer.parameters()),
    )


def test_it_is_the_network_written_by_hand_from_the_same_seed():
    net, after_net = sp.FeedForwardNet(**BRANCHED), sp.rand(3)
    sp.manual_seed(0)
    by_hand, after_hand = branched_by_hand(sp), sp.rand(3)
    assert list(net.state_dict()) == list(by_hand.state_dict())
    inputs = [sp.tensor(x) for x in branched_inputs()]
    assert_same([net(*inputs), after_net], [by_hand(*inputs), after_hand])


def test_a_branched_network_matches_pytorch(mode, torch):
    net = sp.FeedForwardNet(**BRANCHED)
    assert_matches(torch, mode, net, branched_by_hand(torch), branched_inputs())


def test_a_convolutional_network_and_its_statistics_match_pytorch(mode, torch):
    layers = [
        layer("0", "Conv2d", out_channels=4, kernel_size=[3, 2], bias=False),
        layer("1", "BatchNorm2d"),
        layer("2", "Tanh"),
        layer("3", "MaxPool2d", kernel_size=2),
        layer("4", "Flatten"),
        layer("5", "Linear", out_features=2),
    ]
    net, tnn = sp.FeedForwardNet([IMAGE], layers), torch.nn
    assert_same([net["1"].running_mean, net["1"].running_var], [sp.zeros(4), sp.ones(4)])
    peer = tnn.Sequential(
        *(tnn.Conv2d(3, 4, (3, 2), bias=False), tnn.BatchNorm2d(4), tnn.Tanh()),
        *(tnn.MaxPool2d(2), tnn.Flatten(), tnn.Linear(36, 2)),
    )
    assert_matches(torch, mode, net, peer, [RNG.standard_normal((5, 3, 8, 8), np.float32)])
    assert_close(net.state_dict(), dict(peer.state_dict()))


def test_compiled_training_follows_eager_through_new_batch_sizes_and_modes():
    layers = [*BRANCHED["layers"], layer("dropped", "Dropout", "scores")]
    batches = [[sp.tensor(x) for x in branched_inputs(size)] for size in (4, 5, 9, 2)]

    def train(mode):
        sp.manual_seed(0)
        net = sp.FeedForwardNet(BRANCHED["inputs"], layers, "dropped")
        optimizer = optim.SGD(net.parameters(), lr=0.1)

        @mode
        def step(x, ids):
            optimizer.zero_grad()
            loss = F.cross_entropy(net(x, ids), ids % 2)
            loss.backward()
            optimizer.step()
            return loss

        losses = [step(*batch) for batch in batches]
        net.eval()
        return step, [losses, step(*batches[0]), net.state_dict()]

    step, results = train(sp.compile)
    assert_close(results, train(lambda function: function)[1])
    assert step.traces == 3


def test_layers_may_be_listed_in_any_order():
    layers = [
        layer("last", "Linear", "sum", out_features=2),
        layer("sum", "Add", ["b", "a"]),
        layer("a", "Tanh", "x"),
        layer("b", "ReLU", "x"),
    ]
    net, x = sp.FeedForwardNet([X], layers), sp.randn(3, 6)
    assert [name for name, _ in net.named_children()] == ["a", "b", "sum", "last"]
    assert_same(net(x), net["last"](x.relu() + x.tanh()))


def test_depth_is_not_limited_by_recursion():
    layers = [layer(f"n{n}", "Identity", f"n{n - 1}" if n else "x") for n in range(1500)]
    x = sp.randn(1, 6)
    assert_same(sp.FeedForwardNet([X], layers[::-1])(x), x)


def test_any_output_on_request_needs_only_its_own_inputs():
    net = sp.FeedForwardNet(**BRANCHED)
    x, ids = map(sp.tensor, branched_inputs())
    embedded = net["embed"](ids)
    assert_same(net(x, outputs="right"), net["hidden"](x)[:, 3:])
    assert_same(net(ids=ids, outputs=["embed", "ids", "embed"]), (embedded, ids, embedded))
    assert_same(net(x, ids, outputs=["hidden", "side"])[0], net["hidden"](x))
    assert isinstance(net(x, outputs=["left"]), tuple)


def test_layers_that_are_not_needed_do_not_run():
    net = sp.FeedForwardNet([X], [layer("noise", "Dropout"), layer("calm", "Tanh", "x")])
    x, state = sp.randn(2, 6), sp.get_rng_state()
    net(x, outputs="calm")
    assert_same(sp.get_rng_state(), state)
    noisy, calm = net(x)  # by default, every layer that no other reads
    assert_same(calm, x.tanh())
    assert not sp.equal(noisy, x)


def test_compiled_requests_are_told_apart():
    net = sp.FeedForwardNet(**BRANCHED)
    compiled, x = sp.compile(net), sp.randn(2, 6)
    for outputs in ("left", "side", ["left", "side"]):
        assert_close(compiled(x, outputs=outputs), net(x, outputs=outputs))


def test_inputs_by_keyword_several_results_and_options_for_the_call():
    inputs = [SEQUENCE, {"name": "n", "shape": ["batch"], "dtype": "int64"}]
    sources = {"lengths": "n", "input": "x"}  # in any order
    layers = [
        layer("rnn", "LSTM", sources, hidden_size=4, bidirectional=True, outputs=["ys", "h", "c"]),
        layer("self", "MultiheadAttention", ["ys"] * 3, num_heads=2, is_causal=True),
    ]
    net = sp.FeedForwardNet(inputs, layers, ["self", "c"])
    x, lengths = sp.randn(5, 2, 6), sp.tensor([5, 3])
    ys, (_, c) = net["rnn"](x, lengths=lengths)
    assert_same(net(x, lengths), [net["self"](ys, ys, ys, is_causal=True)[0], c])
    assert net.shapes()["h"] == (2, "batch", 4)


def test_settings_that_are_layers_or_tensors():
    block = {"type": "TransformerEncoderLayer", "nhead": 2, "dim_feedforward": 5}
    norm = {"type": "LayerNorm"}
    stack = layer("stack", "TransformerEncoder", encoder_layer=block, num_layers=2, norm=norm)
    state = sp.FeedForwardNet([SEQUENCE], [stack]).state_dict()
    assert state["stack.layers.1.linear1.weight"].shape == (5, 6)
    assert state["stack.norm.weight"].shape == (6,)

    weights = [1, 2, 3, 4, 5, 6]
    loss = layer("loss", "CrossEntropyLoss", ["x", "ids"], weight=weights)
    x, ids = sp.randn(3, 6), sp.tensor([0, 5, 2])
    expected = F.cross_entropy(x, ids, sp.tensor(weights, dtype=sp.float32))
    assert_same(sp.FeedForwardNet(BRANCHED["inputs"], [loss])(x, ids), expected)


# For each type that needs more than one input (batch, 6) and no settings: input shapes and settings
NEEDS = [
    ("Linear", [[6]], {"out_features": 2}),
    ("Softmax LogSoftmax", [[6]], {"dim": 1}),
    ("Split", [[6]], {"split_size": 2}),
    ("Affine", [[6]], {"shape": [6]}),
    ("Combine", [[6], [6]], {"operation": "max"}),
    ("Crop", [[6], [4]], {"offsets": [1]}),
    ("Reduce", [[6]], {"operation": "mean", "dim": 1}),
    ("Repeat", [[6]], {"count": 2}),
    ("Reshape", [[6]], {"shape": [0, 2, -1]}),
    ("Standardize", [[6]], {"dim": 1}),
    ("TopK", [[6]], {"k": 2}),
    ("Unflatten", [[6]], {"dim": 1, "unflattened_size": [2, 3]}),
    ("RNN GRU LSTM RNNCell GRUCell LSTMCell", [[6]], {"hidden_size": 2}),
    ("Embedding EmbeddingBag", [([5], "int64")], {"num_embeddings": 3, "embedding_dim": 2}),
    ("Conv1d ConvTranspose1d", [[2, 5]], {"out_channels": 3, "kernel_size": 2}),
    ("Conv2d ConvTranspose2d", [[2, 5, 5]], {"out_channels": 3, "kernel_size": 2}),
    ("MaxPool1d AvgPool1d", [[2, 5]], {"kernel_size": 2}),
    ("MaxPool2d AvgPool2d", [[2, 5, 5]], {"kernel_size": 2}),
    ("AdaptiveMaxPool1d AdaptiveAvgPool1d", [[2, 5]], {"output_size": 1}),
    ("AdaptiveMaxPool2d AdaptiveAvgPool2d", [[2, 5, 5]], {"output_size": 1}),
    ("BatchNorm2d InstanceNorm2d Dropout2d SequencePool", [[2, 5, 5]], {}),
    ("LocalResponseNorm", [[2, 5, 5]], {"size": 3}),
    ("MultiheadAttention", [[2, 6]] * 3, {"num_heads": 2}),
    ("AdditiveAttention", [[2, 6], [2, 4], [2, 3]], {"hidden_size": 2}),
    ("TransformerEncoderLayer", [[2, 6]], {"nhead": 2, "dim_feedforward": 4}),
    (
        "TransformerEncoder",
        [[2, 6]],
        {"num_layers": 1, "encoder_layer": {"type": "TransformerEncoderLayer", "nhead": 2}},
    ),
    ("TransformerDecoderLayer", [[2, 6]] * 2, {"nhead": 2, "dim_feedforward": 4}),
    (
        "TransformerDecoder",
        [[2, 6]] * 2,
        {"num_layers": 1, "decoder_layer": {"type": "TransformerDecoderLayer", "nhead": 2}},
    ),
    ("Transformer", [[2, 8]] * 2, {"d_model": 8, "num_encoder_layers": 1, "num_decoder_layers": 1}),
    ("GroupNorm", [[4, 5]], {"num_groups": 2}),
    ("Upsample", [[4, 5]], {"scale_factor": 2}),
    ("CRF", [[2, 6], ([2], "int64")], {}),
    ("CrossEntropyLoss NLLLoss", [[6], ([], "int64")], {}),
    ("BCELoss BCEWithLogitsLoss L1Loss MSELoss SmoothL1Loss KLDivLoss", [[6], [6]], {}),
    ("HuberLoss PoissonNLLLoss SoftMarginLoss MultiLabelSoftMarginLoss", [[6], [6]], {}),
    ("HingeEmbeddingLoss CosineSimilarity PairwiseDistance", [[6], [6]], {}),
    ("GaussianNLLLoss MarginRankingLoss TripletMarginLoss", [[6]] * 3, {}),
    ("TripletMarginWithDistanceLoss", [[6]] * 3, {}),
    ("CosineEmbeddingLoss", [[6], [6], []], {}),
    ("MultiMarginLoss", [[6], ([], "int64")], {}),
    ("MultiLabelMarginLoss", [[6], ([6], "int64")], {}),
    ("Bilinear", [[6], [4]], {"in1_features": 6, "in2_features": 4, "out_features": 2}),
    ("Threshold", [[6]], {"threshold": 0, "value": 1}),
    ("Conv3d ConvTranspose3d", [[2, 4, 4, 4]], {"out_channels": 3, "kernel_size": 2}),
    ("MaxPool3d AvgPool3d", [[2, 4, 4, 4]], {"kernel_size": 2}),
    ("AdaptiveMaxPool3d AdaptiveAvgPool3d", [[2, 4, 4, 4]], {"output_size": 1}),
    ("BatchNorm3d InstanceNorm3d Dropout3d", [[2, 4, 4, 4]], {}),
    ("InstanceNorm1d Softmax2d", [[2, 4]], {}),
    ("LPPool1d LPPool2d", [[2, 4]], {"norm_type": 2, "kernel_size": 2}),
    ("UpsamplingNearest2d UpsamplingBilinear2d", [[2, 4, 4]], {"scale_factor": 2}),
    ("PixelShuffle", [[4, 2, 2]], {"upscale_factor": 2}),
    ("PixelUnshuffle", [[4, 2, 2]], {"downscale_factor": 2}),
    ("ChannelShuffle", [[4, 2, 2]], {"groups": 2}),
    ("Unfold", [[2, 4, 4]], {"kernel_size": 2}),
    ("Fold", [[4, 4]], {"output_size": 3, "kernel_size": 2}),
    *(
        row
        for n in (1, 2, 3)
        for row in [
            (f"MaxUnpool{n}d", [[2] * (n + 1), ([2] * (n + 1), "int64")], {"kernel_size": 2}),
            (f"ConstantPad{n}d", [[2] * (n + 1)], {"padding": 1, "value": 2}),
            (f"ZeroPad{n}d ReflectionPad{n}d", [[2] * (n + 1)], {"padding": 1}),
            (f"ReplicationPad{n}d CircularPad{n}d", [[2] * (n + 1)], {"padding": 1}),
        ]
    ),
]
CONTAINERS = {
    "ParameterDict",
    "FeedForwardNet",
    "Module",
    "ModuleDict",
    "ModuleList",
    "ParameterList",
    "Sequential",
}
PUBLIC = {
    name: getattr(nn, name) for name in nn.__all__ if name not in CONTAINERS and "Lazy" not in name
}
del PUBLIC["CTCLoss"]  # it has time first, and these inputs have the batch there


@pytest.mark.parametrize(
    "kind", [name for name, x in PUBLIC.items() if isinstance(x, type) and issubclass(x, nn.Module)]
)
def test_data_can_name_every_layer_and_its_inferred_shape_is_the_real_one(kind):
    forms, settings = next((rest for kinds, *rest in NEEDS if kind in kinds.split()), ([[6]], {}))
    forms = [form if isinstance(form, tuple) else (form, "float32") for form in forms]
    inputs = [
        {"name": f"x{n}", "shape": ["batch", *shape], "dtype": dtype}
        for n, (shape, dtype) in enumerate(forms)
    ]
    net = sp.FeedForwardNet(inputs, [layer("y", kind, [x["name"] for x in inputs], **settings)])
    result = net(*(sp.zeros(3, *shape, dtype=getattr(sp, dtype)) for shape, dtype in forms))
    assert result.shape == tuple(3 if n == "batch" else n for n in net.shapes()["y"])


def test_shapes_follow_open_axes():
    layers = [
        layer("conv", "Conv1d", out_channels=5, kernel_size=3),
        layer("pool", "AdaptiveMaxPool1d", output_size=1),
        layer("flat", "Flatten"),
        layer("scores", "Linear", out_features=2),
    ]
    net = sp.FeedForwardNet([{"name": "x", "shape": ["batch", 4, "time"]}], layers)
    assert net.shapes() == {
        "x": ("batch", 4, "time"),
        "conv": ("batch", 5, None),
        "pool": ("batch", 5, 1),
        "flat": ("batch", 5),
        "scores": ("batch", 2),
    }
    assert net(sp.randn(3, 4, 9)).shape == (3, 2)


class Scale(nn.Module):
    """A user's own layer, with state that any call changes."""

    def __init__(self, in_features, factor=2.0):
        self.weight = nn.Parameter(sp.full([in_features], factor))
        self.register_buffer("noise", sp.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.noise += sp.rand(())
        return x * self.weight


def test_inference_allocates_no_activations_and_changes_nothing():
    state = sp.get_rng_state()
    huge = {"name": "x", "shape": [100_000, 100, 6]}
    tracemalloc.start()
    try:
        net = sp.FeedForwardNet([huge], [layer("scale", Scale), layer("drop", "Dropout")])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000  # one activation takes 240 MB
    assert (net["scale"].calls, net["scale"].noise.item()) == (0, 0)
    assert all(module.training for module in net.modules())
    assert_same(sp.get_rng_state(), state)


def test_types_from_python_work_but_only_those_of_nn_become_data():
    shared = nn.Linear(6, 6)
    layers = [layer("a", lambda: shared), layer("b", lambda: shared), layer("c", Scale, factor=3.0)]
    net, x = sp.FeedForwardNet([X], layers), sp.randn(2, 6)
    assert_same(net(x), shared(shared(x)) * 3)
    assert len(list(net.parameters())) == 3
    with pytest.raises(ValueError, match="layer 'a' cannot be written as data, because its type"):
        net.to_config()

    inputs = [{"name": "x", "shape": ("batch", np.int64(6)), "dtype": sp.float32}]
    net = sp.FeedForwardNet(inputs, [layer("a", nn.Linear, out_features=np.int32(2))])
    assert json.loads(json.dumps(net.to_config())) == {
        "inputs": [X | {"dtype": "float32"}],
        "layers": [layer("a", "Linear", out_features=2)],
    }


def test_a_round_trip_through_json_and_a_copy():
    given = copy.deepcopy(BRANCHED)
    net = sp.FeedForwardNet(**given)
    given["layers"].clear()
    net.to_config()["layers"].clear()
    assert net.to_config() == BRANCHED

    again = sp.FeedForwardNet(**json.loads(json.dumps(net.to_config(), sort_keys=True)))
    again.load_state_dict(net.state_dict())
    assert again.to_config() == BRANCHED
    inputs = [sp.tensor(x) for x in branched_inputs()]
    assert_same([again(*inputs), copy.deepcopy(net)(*inputs)], [net(*inputs)] * 2)


def test_layers_can_have_any_name():
    names = ["inception_3a/1x1", "encoder.0", "train", "forward", "_built", "0", "层 one"]
    net = sp.FeedForwardNet([X], [layer(name, "Linear", out_features=6) for name in names])
    assert list(net.state_dict()) == [f"{n}.{kind}" for n in names for kind in ("weight", "bias")]
    assert net.double().train(False)(sp.randn(2, 6).double()).dtype == sp.float64
    assert not net["train"].training
    with pytest.raises(KeyError, match="did you mean 'train'"):
        net["trian"]


RELU = layer("a", "ReLU")
FAULTS = {
    "the layers form a cycle: 'a' -> 'b' -> 'a'": [
        layer("a", "Add", ["x", "b"]),
        layer("b", "Tanh"),
    ],
    "the layers form a cycle: 'a' -> 'a'": [layer("a", "ReLU", "a")],
    "two layers are named 'a'": [RELU, RELU],
    "layer 'x' (ReLU) gives 'x', a name that an input already has": [layer("x", "ReLU")],
    "layer 'b' (Tanh) gives 'a', a name that layer 'a'": [RELU, layer("b", "Tanh", outputs="a")],
    "layer 'b' (Tanh) reads 'aa', which is no input and no layer's output; did you mean 'a'?": [
        RELU,
        layer("b", "Tanh", "aa"),
    ],
    "reads 'a', but that layer's outputs have names of their own: p, q": [
        layer("a", "Split", split_size=3, outputs=["p", "q"]),
        layer("b", "Tanh", "a"),
    ],
    "it gives 3 tensors for the outputs ['p', 'q']": [
        layer("a", "Split", split_size=2, outputs=["p", "q"])
    ],
    "layer 'b' (Add), given 'x' (batch, 6) and 'a' (batch, 2): Add: the shapes": [
        layer("a", "Slice", stop=2),
        layer("b", "Add", ["x", "a"]),
    ],
    "layer 'a' (Linear), given 'x' (batch, 6): linear: input": [
        layer("a", "Linear", in_features=5, out_features=2)
    ],
    "layer 'b' (Linear), given 'a' (?): in_features would depend on an open axis": [
        layer("a", "Flatten", start_dim=0),
        layer("b", "Linear", out_features=2),
    ],
    "key_size is axis -1 of input 1, and there is no such axis": [
        layer("a", "AdditiveAttention", hidden_size=2)
    ],
    "its output 'a' would be empty": [layer("a", "Slice", start=6)],
    "it needs the setting 'out_features'": [layer("a", "Linear")],
    "no setting 'out_feature'; did you mean 'out_features'?": [layer("a", "Linear", out_feature=2)],
    "it has no setting 'input'": [layer("a", "ReLU", input="x")],
    "bias must be bool, not 'false'": [layer("a", "Linear", out_features=2, bias="false")],
    "out_features must be int, not 2.5": [layer("a", "Linear", out_features=2.5)],
    "there is no layer type 'Relu'; did you mean 'ReLU'?": [layer("a", "Relu")],
    "there is no layer type 'os.system'": [layer("a", "os.system")],
    "there is no layer type 'functional'": [layer("a", "functional")],
    "there is no layer type 'Parameter'": [layer("a", "Parameter")],
    "there is no layer type 'Sequential'": [layer("a", "Sequential")],
    "its type made a list, not a Module": [layer("a", lambda: [])],
    "layer 'a' needs a type": [{"name": "a"}],
    "layers[1] must be a dict with a name": [RELU, {"type": "ReLU"}],
    "the inputs of layer 'a' must be a name or a list of names": [layer("a", "ReLU", [0])],
    "layers must be a list": [],
}


@pytest.mark.parametrize("message", FAULTS)
def test_faulty_layers(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        sp.FeedForwardNet([X], FAULTS[message])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": [X, X]}, "two inputs are named 'x'"),
        ({"inputs": [X, IMAGE]}, "layer 'a' must name its inputs"),
        ({"inputs": [X | {"shape": [None, 6]}]}, "input 'x' needs a shape"),
        ({"inputs": [X | {"shape": [-1, 6]}]}, "input 'x' needs a shape"),
        ({"inputs": [X | {"dtype": "float"}]}, "input 'x' has the dtype 'float'; did you mean"),
        ({"inputs": [X | {"size": 3}]}, "input 'x' has the key 'size'"),
        ({"inputs": [X | {"name": "outputs"}]}, "an input cannot be named 'outputs'"),
        ({"outputs": ["a", "b"]}, "outputs asks for 'b', which is no input"),
        ({"outputs": []}, "outputs must be a name or a list of names"),
    ],
)
def test_faulty_inputs_and_outputs(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        sp.FeedForwardNet(**{"inputs": [X], "layers": [RELU]} | change)


def test_dotted_names_cannot_hide_a_parameter():
    block = layer("a", "TransformerEncoderLayer", nhead=2, dim_feedforward=4)
    with pytest.raises(ValueError, match=r"two layers have a tensor named 'a\.norm1\.weight'"):
        sp.FeedForwardNet([SEQUENCE], [block, layer("a.norm1", "LayerNorm")])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net, x: net(x), TypeError, "these outputs need the input 'ids'"),
        (lambda net, x: net(x, x, x), TypeError, "got 3 inputs, but has only ['x', 'ids']"),
        (lambda net, x: net(x, x=x), TypeError, "input 'x' was given twice"),
        (lambda net, x: net(x, id=x), TypeError, "no input 'id'; did you mean 'ids'?"),
        (lambda net, x: net(x.numpy(), outputs="left"), TypeError, "'x' must be a tensor"),
        (lambda net, x: net(x.T, outputs="left"), ValueError, "(6, 2), expected (batch, 6)"),
        (lambda net, x: net(x[0], outputs="left"), ValueError, "(6,), expected (batch, 6)"),
        (lambda net, x: net(x, outputs="lift"), ValueError, "did you mean 'left'?"),
        (lambda net, x: net(x, sp.tensor([0, 7])), IndexError, "in layer 'embed' (Embedding)"),
    ],
)
def test_faulty_calls(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(sp.FeedForwardNet(**BRANCHED), sp.randn(2, 6))


def test_partition_dim_is_kept_and_changes_nothing_in_one_process():
    plain = sp.FeedForwardNet(**BRANCHED)
    config = copy.deepcopy(BRANCHED) | {"partition_dim": 1}
    config["layers"][0]["partition_dim"] = 0
    sp.manual_seed(0)
    marked = sp.FeedForwardNet(**config)
    assert marked.to_config() == config
    inputs = sp.randn(2, 6), sp.tensor([1, 4])
    assert_same(marked(*inputs), plain(*inputs))


@pytest.mark.parametrize("dim", [2, -1, True, "1", None])
def test_partition_dim_is_0_or_1(dim):
    with pytest.raises(ValueError, match="partition_dim of the network must be 0"):
        sp.FeedForwardNet([X], [layer("a", "ReLU")], partition_dim=dim)
    with pytest.raises(ValueError, match="partition_dim of layer 'a' must be 0"):
        sp.FeedForwardNet([X], [layer("a", "ReLU", partition_dim=dim)])


def test_a_layer_that_is_assigned_later_takes_the_described_ones_place(mode):
    net = sp.FeedForwardNet(
        [{"name": "x", "shape": [2]}], [{"name": "head", "type": "Linear", "out_features": 2}]
    )
    run, x = mode(net), sp.tensor([-1.0, 2])
    run(x)
    net.head = nn.ReLU()
    assert run(x).tolist() == [0, 2]
    assert net["head"] is net.head
    assert not net.state_dict()
    with pytest.raises(ValueError, match="'head' was replaced"):
        net.to_config()


def test_a_layer_whose_name_extends_anothers_is_loaded():
    layers = [{"name": name, "type": "Linear", "out_features": 2} for name in ("a", "a.b")]
    net, source = (sp.FeedForwardNet([{"name": "x", "shape": [2]}], layers) for _ in range(2))
    state = source.state_dict() | {"a.b.c": sp.ones(1)}
    assert net.load_state_dict(state, strict=False) == ([], ["a.b.c"])
    assert sp.equal(net["a.b"].weight, source["a.b"].weight)
