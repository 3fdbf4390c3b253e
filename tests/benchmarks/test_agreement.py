"""From equal weights, every contender trains as PyTorch does."""

from dataclasses import replace

import pytest

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS, LanguageModel, Mlp

SMALL = LanguageModel("lstm", vocabulary=11, embedding=6, width=9, layers=2, batch=3, steps=5)


@pytest.fixture(autouse=True)
def pytorch_on_one_thread():
    """Its threads spin, which makes it tens of times slower when other tests share the cores."""
    torch = pytest.importorskip("torch", reason="PyTorch, the reference, is not installed")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_trains_as_pytorch(contender, workload, steps, tolerance):
    expected = CONTENDERS["torch"].load()(workload).losses(steps)
    losses = CONTENDERS[contender].load()(workload).losses(steps)
    assert losses == pytest.approx(expected, rel=0, abs=tolerance)
    assert expected[0] - expected[-1] > 100 * tolerance, "too little was learnt to tell"


@pytest.mark.parametrize(
    ("name", "steps"),
    [("char-lstm", 20), ("char-gru", 20), ("char-custom", 20), ("mlp", 5), ("word-lstm", 5)],
)
def test_compiled_sampan_at_full_size(name, steps):
    assert_trains_as_pytorch("sampan", WORKLOADS[name], steps, tolerance=1e-4)


@pytest.mark.parametrize(
    "workload",
    [Mlp((13, 9, 7, 4), batch=5), SMALL, replace(SMALL, cell="gru"), replace(SMALL, cell="custom")],
    ids=["mlp", "lstm", "gru", "custom"],
)
def test_jax_at_a_small_size(workload):
    pytest.importorskip("jax", reason="JAX is not installed")
    assert_trains_as_pytorch("jax", workload, steps=21, tolerance=1e-5)
