"""Whole networks that others exported, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest
from exported import runtime_session
from helpers import EFFORT, assert_close
from onnx_suite import floats

import sampan as sp
from sampan.formats.onnx import load

onnx = pytest.importorskip("onnx", reason="the networks come with it; install the onnx extra")

LIGHT = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))
costly = pytest.mark.skipif(EFFORT < 10, reason="it is slow; set SAMPAN_TEST_EFFORT=10")


def _up_to_scores(path):
    """Equal scores reach 1e31, where a softmax turns one rounding into all or nothing."""
    model = onnx.load(path)
    if model.graph.node[-1].op_type == "Softmax":
        model.graph.node[-1].op_type = "Identity"
    return model


def _with_random_weights(model):
    """Their own weights are all equal, which would hide a mix-up of channels."""
    rng = np.random.default_rng(0)
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    for node in [x for x in model.graph.node if x.op_type == "ConstantOfShape"]:
        shape = stored[node.input[0]]
        uniform = rng.random(shape, np.float32)
        weight = uniform + 0.5 if len(shape) == 1 else (uniform - 0.5) * 3 / shape[1:].prod() ** 0.5
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(weight.astype("f"), node.output[0])
        )
        model.graph.node.remove(node)
    model.ir_version = 7
    return model


@pytest.mark.parametrize(
    "path",
    [x if "squeezenet" in x.name else pytest.param(x, marks=costly) for x in LIGHT],
    ids=lambda path: path.stem,
)
def test_light_networks(path, tmp_path):
    x, source = floats(1, 3, 224, 224), tmp_path / path.name
    for model in (_up_to_scores(path), _with_random_weights(_up_to_scores(path))):
        onnx.save(model, source)
        net, expected = load(source), runtime_session(source)(x)
        with sp.no_grad():
            for run in [net, sp.compile(net)] if EFFORT >= 10 else [net]:
                assert_close(run(sp.tensor(x)), expected, tolerance=1e-4)


@costly
def test_mini_lm_compiles_once_for_all_sizes():
    hub = pytest.importorskip("huggingface_hub", reason="it downloads; install the hub extra")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    net = load(path)
    compiled = sp.compile(net)
    for batch, length in [(2, 9), (3, 17), (5, 40), (8, 6)]:
        ids = sp.randint(30522, [batch, length])
        mask = (sp.arange(length) < sp.randint(1, length, [batch, 1])).long()
        inputs = ids, mask, ids % 2
        expected = runtime_session(path)(*inputs)
        with sp.no_grad():
            assert_close(net(*inputs), expected)
            assert_close(compiled(*inputs), expected)
    assert compiled.traces == 2
