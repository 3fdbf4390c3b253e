"""From equal weights, every contender trains as PyTorch does."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_close

from benchmarks.contenders import CONTENDERS
from benchmarks.target import CPU
from benchmarks.workloads import WORKLOADS, LanguageModel, Mlp, ResNet, TextCnn

RECURRENT = LanguageModel("lstm", vocabulary=11, embedding=6, width=9, layers=2, batch=3, steps=5)
SMALL = {
    "mlp": Mlp((13, 9, 7, 4), batch=5),
    "lstm": RECURRENT,
    "gru": replace(RECURRENT, cell="gru"),
    "custom": replace(RECURRENT, cell="custom"),
    "text-cnn": TextCnn(vocabulary=31, embedding=6, filters=5, batch=4, steps=9, widths=(2, 3)),
    # One block with each kind of shortcut. With four channels, PyTorch 2.13 crashes in the weight
    # gradient of a strided channels-last 1x1 convolution.
    "resnet": ResNet((8, 12), depth=1, batch=3, side=6),
}
STEPS = 21


@pytest.fixture(autouse=True)
def pytorch_on_one_thread(torch):
    """Its threads spin, which makes it tens of times slower when other tests share the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def training(contender, workload):
    if contender == "jax":
        jax = pytest.importorskip("jax", reason="JAX is not installed")
        jax.config.update("jax_disable_most_optimizations", True)  # compiling is all of its cost
    return CONTENDERS[contender].load()(workload, CPU)


def assert_trains_as_pytorch(contender, workload, steps, tolerance):
    """Returns both sides, trained."""
    subject, reference = training(contender, workload), training("torch", workload)
    expected = reference.losses(steps)
    assert subject.losses(steps) == pytest.approx(expected, rel=0, abs=tolerance)
    assert expected[0] - expected[-1] > 100 * tolerance, "too little was learnt to tell"
    return subject, reference


@pytest.mark.parametrize("name", ["char-lstm", "char-gru", "char-custom"])
def test_compiled_sampan_at_full_size(name):
    assert_trains_as_pytorch("sampan", WORKLOADS[name], steps=20, tolerance=1e-4)


@pytest.mark.parametrize(
    ("contender", "name"),
    [("sampan", "mlp"), ("jax", "mlp"), ("jax", "lstm"), ("jax", "gru"), ("jax", "custom")],
)
def test_at_a_small_size(contender, name):
    assert_trains_as_pytorch(contender, SMALL[name], STEPS, tolerance=1e-5)


@pytest.mark.parametrize("contender", ["sampan", "jax"])
def test_a_small_resnet_and_its_running_statistics(contender):
    subject, reference = assert_trains_as_pytorch(contender, SMALL["resnet"], STEPS, tolerance=1e-5)
    state = subject.state.statistics if contender == "jax" else subject.model.state_dict()
    expected = {name: x for name, x in reference.model.state_dict().items() if "running" in name}
    assert len(expected) == 12
    assert_close({name: state[name] for name in expected}, expected)


@pytest.mark.parametrize("contender", ["sampan", "torch", "jax"])
def test_a_small_text_cnn_without_dropout_and_then_with_it(contender):
    workload = SMALL["text-cnn"]
    subject, reference = assert_trains_as_pytorch(contender, workload, STEPS, tolerance=1e-5)
    subject.set_dropout(True)
    assert np.abs(np.subtract(subject.losses(4), reference.losses(4))).max() > 1e-2
