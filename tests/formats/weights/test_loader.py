"""The oracles compute as each system does, in NumPy, from the arrays that go into the file."""

import pickle

import foreign_weights as files
import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn
from sampan.formats import load_weights


def drawn(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(-1, 1, shape).astype("f4") for name, shape in shapes.items()}


def written(tmp_path, data):
    (tmp_path / "weights").write_bytes(data)
    return tmp_path / "weights"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def small_network():
    layers = [
        {"name": "conv", "type": "Conv2d", "out_channels": 3, "kernel_size": [2, 3]},
        {"name": "bn", "type": "BatchNorm2d"},
        {"name": "flat", "type": "Flatten"},
        {"name": "square", "type": "Linear", "out_features": 3},
        {"name": "fc", "type": "Linear", "out_features": 2},
    ]
    return sp.FeedForwardNet([{"name": "x", "shape": ["batch", 2, 2, 3]}], layers).eval()


SMALL = drawn(k=(3, 12), kb=3, gamma=3, beta=3, mean=3, var=3, s=(3, 3), sb=3, w=(3, 2), b=2)
SMALL["var"] = abs(SMALL["var"])
SINGA = """conv/weight conv/bias bn/gamma bn/beta bn/mean bn/var
    square/weight square/bias fc/weight fc/bias"""
STATES = "conv.W conv.b bn.scale bn.bias bn.running_mean bn.running_var square.W square.b fc.W fc.b"
PADDLE = """_conv.w0 _conv.wbias _bn.w0 _bn.wbias _bn.w1 _bn.w2
    _square.w0 _square.wbias _fc.w0 _fc.wbias"""


def small(names):
    return dict(zip(names.split(), SMALL.values(), strict=True))


def merged(arrays):
    dims = {name: [1, *x.shape][-2:] if "conv" not in name else [] for name, x in arrays.items()}
    return files.paddle_merged(*((name, dims[name], "", x) for name, x in arrays.items()))


WRITERS = {
    "snapshot": lambda path: written(path, files.singa_snapshot(small(SINGA))),
    "old pickle": lambda path: written(path, pickle.dumps(small(SINGA.replace("/", "_")))),
    "states": lambda path: written(
        path, files.singa_states(small(STATES) | {"conv.W": SMALL["k"].reshape(3, 2, 2, 3)})
    ),
    "pass": lambda path: files.paddle_pass(path / "pass-00000", small(PADDLE)),
    "merged": lambda path: written(path, merged(small(PADDLE))),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_convolution_batch_norm_and_dense(tmp_path, kind):
    net, x = small_network(), drawn(x=(4, 2, 2, 3))["x"]
    assert load_weights(net, WRITERS[kind](tmp_path)) == ([], [])
    k, kb, gamma, beta, mean, var, s, sb, w, b = SMALL.values()
    hidden = (x.reshape(4, 12) @ k.T + kb - mean) / np.sqrt(var + 1e-5) * gamma + beta
    assert_close(net(sp.tensor(x)), (hidden @ s + sb) @ w + b)


@pytest.mark.parametrize("transposed", [[], ["square"]])
def test_a_square_weight_is_not_guessed_at(tmp_path, transposed):
    net, (s, sb, w) = small_network(), (SMALL[x] for x in ("s", "sb", "w"))
    square = {"square/weight": s.T if transposed else s, "square/bias": sb}
    for arrays in square, small(SINGA) | square | {"fc/weight": w.T}:
        path = written(tmp_path, pickle.dumps(arrays))
        with pytest.raises(ValueError, match="'square/weight' is square"):
            load_weights(net, path, strict=False)
        load_weights(net, path, strict=False, transposed=transposed)
        assert_same(net["square"].weight, s.T)
    assert_same(net["fc"].weight, w.T)
    with pytest.raises(ValueError, match="must list some of the linear layers"):
        load_weights(net, path, transposed=["conv"])
    with pytest.raises(ValueError, match="only for SINGA's files"):
        load_weights(net, WRITERS["pass"](tmp_path), transposed=transposed)


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_the_flat_vector_of_a_singa_rnn(tmp_path, kind, gates):
    rows, suffixes = 2 * gates, ["l0", "l0_reverse", "l1", "l1_reverse"]
    shapes = {}
    for suffix, width in zip(suffixes, [3, 3, 4, 4], strict=True):
        shapes |= {f"weight_ih_{suffix}": (rows, width), f"weight_hh_{suffix}": (rows, 2)}
    arrays = drawn(**shapes, **{f"bias_{x}_{y}": rows for y in suffixes for x in ("ih", "hh")})
    vector = np.concatenate([x.ravel() for x in arrays.values()])
    model = nn.Sequential({"rnn": getattr(nn, kind)(3, 2, 2, bidirectional=True)})
    load_weights(model, written(tmp_path, pickle.dumps({"rnn_w": vector})))
    assert_same(model.rnn.state_dict(), arrays)
    with pytest.raises(ValueError, match=rf"has the shape \({vector.size - 1},\)"):
        load_weights(model, written(tmp_path, pickle.dumps({"rnn_w": vector[1:]})))


def test_a_paddle_lstm(tmp_path):
    table, projection, recurrent, bias = drawn(a=(5, 3), b=(3, 8), c=(2, 8), d=14).values()
    arrays = {"emb": table, "_lstm_transform_lstm.w0": projection, "_lstm.w0": recurrent}
    model = nn.Sequential({"embed": nn.Embedding(5, 3), "lstm": nn.LSTM(3, 2)})
    folder = files.paddle_pass(tmp_path / "a", arrays | {"_lstm.wbias": bias})
    with pytest.raises(ValueError, match=r"'_lstm\.wbias' has peepholes that are not zero"):
        load_weights(model, folder, {"embed": "emb"})
    bias[8:] = 0
    folder = files.paddle_pass(tmp_path / "b", arrays | {"_lstm.wbias": bias})
    load_weights(model, folder, {"embed": "emb"})
    hidden = memory = np.zeros(2, "f4")
    for token in [4, 0, 2]:
        total = table[token] @ projection + hidden @ recurrent + bias[:8]
        candidate, admit, forget, output = np.split(total, 4)
        memory = np.tanh(candidate) * sigmoid(admit) + memory * sigmoid(forget)
        hidden = sigmoid(output) * np.tanh(memory)
    assert_close(model(sp.tensor([4, 0, 2]))[0][-1], hidden)


def test_a_paddle_rnn_whose_tensors_are_named(tmp_path):
    arrays = drawn(w=(3, 2), b=2, u=(2, 2), c=2)
    roles = ["weight_ih_l0", "bias_ih_l0", "weight_hh_l0", "bias_hh_l0"]
    rnn = nn.RNN(3, 2)
    load_weights(
        rnn, files.paddle_pass(tmp_path / "a", arrays), dict(zip(roles, arrays, strict=True))
    )
    (w, b, u, c), x = arrays.values(), drawn(x=(2, 3))["x"]
    assert_close(rnn(sp.tensor(x))[0][1], np.tanh(x[1] @ w + b + np.tanh(x[0] @ w + b + c) @ u + c))


@pytest.mark.parametrize(
    ("layer", "message"), [(nn.GRU, "reset gate"), (nn.Conv1d, "no known layout for a Conv1d")]
)
def test_what_paddle_cannot_give(tmp_path, layer, message):
    folder = files.paddle_pass(tmp_path / "a", drawn(**{"_a.w0": 12}))
    with pytest.raises(ValueError, match=message):
        load_weights(nn.Sequential({"a": layer(2, 2, 3)}), folder, strict=False)


def test_a_sparse_paddle_matrix(tmp_path):
    path = written(tmp_path, files.paddle_parameter(np.float32([5, 6]), [0, 1, 1, 2], [1, 0]))
    layer = nn.Linear(3, 4, bias=False)
    load_weights(layer, path, {"weight": "weights"})
    assert layer.weight.T.tolist() == [[0, 5, 0, 0], [0, 0, 0, 0], [6, 0, 0, 0]]
    with pytest.raises(ValueError, match=r"at least \(3, 2\), where \(2, 4\)"):
        load_weights(nn.Linear(2, 4, bias=False), path, {"weight": "weights"})


def test_the_model_is_found_inside_a_pytorch_checkpoint(torch, tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).eval()
    ours, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(2, 3)
    state = {f"module.{name}": value for name, value in theirs.state_dict().items()}
    torch.save({"model": state, "loss": x}, tmp_path / "a.pt")
    assert load_weights(ours, tmp_path / "a.pt") == ([], [])
    assert_close(ours(sp.tensor(x.numpy())), theirs(x))
    average = {name: value * 0 for name, value in theirs.state_dict().items()}
    torch.save({"model": state, "ema": average}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"under both 'model\.module' and 'ema'"):
        load_weights(ours, tmp_path / "a.pt")
    load_weights(ours, tmp_path / "a.pt", {"": "ema"})
    assert not ours[0].weight.any()


def test_a_tied_tensor_needs_one_name(tmp_path):
    model = nn.Sequential({"a": nn.Embedding(2, 3), "b": nn.Linear(3, 2, bias=False)})
    model.b.weight, arrays = model.a.weight, drawn(**{"b.weight": (2, 3)})
    assert load_weights(model, written(tmp_path, files.npz(arrays))) == ([], [])
    assert_same(model.a.weight, arrays["b.weight"])


def test_the_report_of_what_does_not_fit(tmp_path):
    net = small_network()
    before = [x.clone() for x in net.parameters()]
    arrays = small(SINGA.replace("fc/", "top/"))
    path = written(tmp_path, files.singa_snapshot(arrays | {"conv/weight": SMALL["k"].T.copy()}))
    with pytest.raises(ValueError, match=r"\(SINGA snapshot\) does not fit") as caught:
        load_weights(net, path, transposed=[])
    assert [line.strip(" ;") for line in str(caught.value).splitlines()[1:]] == [
        "conv.weight: the file's 'conv/weight' has the shape (12, 3), where (3, 12) would fit",
        "fc.weight: the file has no 'fc/weight'",
        "fc.bias: the file has no 'fc/bias'",
        "nothing takes the file's 'top/weight' (3, 2)",
        "nothing takes the file's 'top/bias' (2,)",
    ]
    assert_same(list(net.parameters()), before)

    path = written(tmp_path, files.singa_snapshot(arrays))
    report = load_weights(net, path, strict=False, transposed=[])
    assert report == (["fc.weight", "fc.bias"], ["top/weight", "top/bias"])
    assert load_weights(net, path, {"fc": "top"}) == ([], [])
    with pytest.raises(ValueError, match="the model has no layer or tensor 'top'"):
        load_weights(net, path, {"top": "fc"})
    with pytest.raises(ValueError, match="the file has no 'tpo/weight'"):
        load_weights(net, path, {"fc": "tpo"}, strict=False)
    with pytest.raises(ValueError, match="does not fit"):
        load_weights(nn.Sequential({"other": nn.Linear(1, 1)}), path, strict=False)
