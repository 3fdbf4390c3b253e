"""The cost model against simulations and worked examples, and the command that projects from it."""

import dataclasses
import json
import math
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import cost_model, projection
from benchmarks.cost_model import Network, Step, all_reduce_seconds, efficiency, step_seconds

NETWORK = Network(latency=3e-5, bandwidth=1e9, summing=4e9)


def ring_messages(nodes, size):
    """Rounds of (sender, receiver, the elements sent, whether they are added)."""
    pieces = np.array_split(np.arange(size), nodes)
    for turn in range(2 * (nodes - 1)):
        adds = turn < nodes - 1
        yield [(n, (n + 1) % nodes, pieces[(n - turn) % nodes], adds) for n in range(nodes)]


def halving_messages(nodes, size):
    core, elements = 2 ** int(math.log2(nodes)), np.arange(size)
    yield [(n, n - core, elements, True) for n in range(core, nodes)]
    bits = [2**k for k in range(int(math.log2(core)))]

    def owned(node, bit):
        return elements[elements % (2 * bit) == node % (2 * bit)]

    for bit in bits:
        yield [(n, n ^ bit, owned(n ^ bit, bit), True) for n in range(core)]
    for bit in reversed(bits):
        yield [(n, n ^ bit, owned(n, bit), False) for n in range(core)]
    yield [(n - core, n, elements, False) for n in range(core, nodes)]


@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 6, 8])
@pytest.mark.parametrize("algorithm", ["ring", "halving"])
def test_an_all_reduce_takes_as_long_as_its_messages(algorithm, nodes):
    size = 24_000
    values = np.random.default_rng(0).integers(100, size=(nodes, size))
    total, clocks = values.sum(0), np.zeros(nodes)
    for messages in {"ring": ring_messages, "halving": halving_messages}[algorithm](nodes, size):
        sent, started = values.copy(), clocks.copy()
        for sender, receiver, elements, adds in messages:
            values[receiver, elements] = sent[sender, elements] + adds * sent[receiver, elements]
            travel = NETWORK.latency + len(elements) / NETWORK.bandwidth
            arrival = max(started[sender], started[receiver]) + travel
            clocks[receiver] = arrival + adds * len(elements) / NETWORK.summing
    assert (values == total).all()
    assert all_reduce_seconds(size, nodes, NETWORK, algorithm) == pytest.approx(clocks.max())


def test_small_buffers_halve_and_large_ones_go_round():
    for size, faster in ((1_000, "halving"), (10**9, "ring")):
        best = all_reduce_seconds(size, 800, NETWORK, None)
        assert best == all_reduce_seconds(size, 800, NETWORK, faster)


@pytest.mark.parametrize("nodes", [1, 2, 32, 800])
def test_the_slowest_node_is_as_slow_as_in_a_sample(nodes):
    slowest = np.random.default_rng(0).standard_normal((4000, nodes)).max(1).mean()
    assert cost_model.straggling(nodes) == pytest.approx(slowest, abs=0.05)


def test_overlap_hides_all_but_the_last_bucket_until_the_link_is_full():
    step = Step(seconds=3.0, deviation=0.0, buckets=(100, 100))  # ready after 2 and 3 seconds
    fast, slow = (Network(0.0, rate, math.inf) for rate in (200.0, 50.0))
    assert step_seconds(step, 2, fast) == pytest.approx(3.5)
    assert step_seconds(step, 2, fast, overlap=False) == pytest.approx(4.0)
    assert step_seconds(step, 2, slow) == pytest.approx(6.0)
    assert efficiency(step, 2, slow, overlap=False) == pytest.approx(3 / 7)


def test_one_node_loses_nothing_and_two_wait_for_the_slower():
    step = Step(seconds=1.0, deviation=0.1, buckets=(1000,))
    assert efficiency(step, 1, NETWORK) == pytest.approx(1)
    free = Network(0.0, math.inf, math.inf)
    assert step_seconds(step, 2, free) == pytest.approx(1 + 0.1 / math.sqrt(math.pi), abs=0.005)


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_network_is_found_again_from_its_times(nodes):
    times = {n: all_reduce_seconds(n, nodes, NETWORK, "halving") for n in (8, 10**5, 10**7)}
    found = cost_model.fitted_network(times, nodes, NETWORK.summing)
    assert dataclasses.astuple(found) == pytest.approx(dataclasses.astuple(NETWORK))
    with pytest.raises(ValueError, match="less time than their sums"):
        cost_model.fitted_network(times, nodes, summing=1e6)


@pytest.fixture
def project(monkeypatch, tmp_path, capsys):
    """Runs the command for a step of a second with a gigabyte of gradient, and gives its output."""

    def run(*options, steps=None):
        steps = steps or {"net": dataclasses.asdict(Step(1.0, 0.0, (10**9,)))}
        file = tmp_path / "measured.json"
        file.write_text(json.dumps({"network": {"summing": 1e18}, "steps": steps}))
        monkeypatch.setattr(sys, "argv", ["projection", str(file), *map(str, options)])
        projection.main()
        return capsys.readouterr().out

    return run


def test_the_table_is_for_the_network_that_is_given(project):
    output = project("--network", 8, 0)  # a second for the gradient between two nodes
    assert output.startswith("Projected, not measured")
    assert "| `net` | 8 Gb/s, 0 µs | no | 50% | 36% | 34% | 34% | 33% | 33% |" in output


def test_the_chart_is_the_same_each_time(project, tmp_path):
    pytest.importorskip("matplotlib", reason="install the plot extra")
    files = tmp_path / "first.svg", tmp_path / "second.svg"
    for file in files:
        project("--out", file)
    words = set(ElementTree.parse(files[0]).getroot().itertext())
    assert {"net", "800", "Projected efficiency", *projection.NETWORKS} <= words
    assert files[0].read_bytes() == files[1].read_bytes()


def test_another_kind_of_file_is_refused(project, capsys):
    with pytest.raises(SystemExit):
        project(steps={"net": {"speedup": 2}})
    assert "was not written by" in capsys.readouterr().err
