"""The arithmetic between the measurements and the report."""

import json
import math

import pytest

from benchmarks import report
from benchmarks.results import Entry, Result, Run
from benchmarks.workloads import STANDARD


def timed(**rounds):
    entries = {name: Entry(step_seconds=seconds) for name, seconds in rounds.items()}
    return Result(flops=2 * 10**9, entries=entries, peak_rates=[4e9, 4e9, 1e9])


def checked(tolerances=(1e-4, 1e-4), **losses):
    result = Result(flops=1, entries={name: Entry(losses=each) for name, each in losses.items()})
    result.check_losses(tolerances)
    return result.entries


def test_operation_counts():
    gflop = {name: round(workload.flops / 1e9, 1) for name, workload in STANDARD.items()}
    assert gflop == {
        "mlp": 0.4,
        "char-lstm": 11.5,
        "char-gru": 8.7,
        "char-custom": 5.0,
        "word-lstm": 6.3,
        "text-cnn": 3.4,
        "resnet20": 15.6,
        "resnet18": 106.5,
    }


def test_speedup_is_the_median_of_ratios_not_the_ratio_of_medians():
    assert timed(sampan=[1, 2, 4], torch=[3, 2, 8]).speedup() == ("torch", 2, 1, 3)


def test_the_rival_is_the_peer_with_the_lowest_median():
    result = timed(sampan=[4, 4, 4], torch=[1, 5, 5], jax=[2, 2, 9])
    assert result.speedup() == ("jax", 0.5, 0.5, 2.25)


def test_a_peer_that_failed_midway_is_no_rival():
    result = timed(sampan=[1, 1, 1], torch=[3, 3, 3], jax=[2])
    result.entries["jax"].problem = "failed: MemoryError"
    assert result.speedup().peer == "torch"
    assert result.share_of_peak("jax") is None


def test_a_speedup_needs_both_sides():
    assert timed(sampan=[1, 1, 1]).speedup() is None
    assert timed(sampan=[], torch=[1, 1, 1], jax=[1, 1, 1]).speedup() is None


def test_share_of_peak_pairs_each_round_with_its_own_peak():
    assert timed(sampan=[1, 2, 4]).share_of_peak("sampan") == 0.5


def test_the_geometric_mean_leaves_no_workload_out():
    run = Run({}, {"a": timed(sampan=[1], jax=[2]), "b": timed(sampan=[1], jax=[8])})
    assert run.mean_speedup() == pytest.approx(4)
    run.results["c"] = timed(sampan=[], jax=[1])
    assert run.mean_speedup() is None


def test_losses_that_differ_disqualify():
    entries = checked(sampan=[2.0, 1.00005], torch=[2.0, 1.0], jax=[2.0, 0.9998])
    assert entries["sampan"].loss_error == pytest.approx(5e-5)
    assert [entry.problem for entry in entries.values()] == [
        None,
        None,
        "failed: its losses differ from torch's",
    ]


def test_each_step_has_its_own_tolerance():
    entries = checked((1e-4, 0.1), sampan=[2.0, 1.05], torch=[2.0, 1.0], jax=[2.05, 1.0])
    assert entries["sampan"].problem is None
    assert entries["jax"].problem == "failed: its losses differ from torch's"


def test_a_nan_loss_disqualifies():
    entries = checked(sampan=[2.0, math.nan], torch=[2.0, 1.0])
    assert entries["sampan"].problem == "failed: its loss is not finite"


@pytest.mark.parametrize("reference", [{}, {"torch": []}, {"torch": [math.nan]}])
def test_without_a_sound_reference_no_agreement_is_claimed(reference):
    entry = checked(sampan=[2.0], **reference)["sampan"]
    assert (entry.loss_error, entry.problem) == (None, None)


def test_an_oracle_stands_in_for_a_reference_that_does_not_compete():
    entries = {"sampan": Entry(losses=[2.0]), "tinygrad": Entry(losses=[2.5])}
    Result(1, entries, oracle=Entry(losses=[2.0])).check_losses([1e-4])
    assert (entries["sampan"].loss_error, entries["sampan"].problem) == (0, None)
    assert entries["tinygrad"].problem == "failed: its losses differ from torch's"


@pytest.fixture
def run():
    result = timed(sampan=[1, 2, 4], torch=[3, 2, 8], jax=[])
    result.entries["jax"].problem = "failed: MemoryError"
    result.entries["sampan"].cold_seconds = 1.5
    result.entries["sampan"].peak_bytes = 120_000_000
    return Run({"threads": "2"}, {"net": result}, {"numpy": 0.125})


def test_text_report(run):
    lines = [" ".join(line.split()) for line in report.as_text(run).splitlines()]
    assert "| net | torch | 2.00 | 1.00 to 3.00 | 2.00 | 4 |" in lines
    assert "| net | sampan | 2000.00 | 50% | 1.50 | - | 120 | - | - |" in lines
    assert "| net | jax | failed | - | - | - | - | - | - |" in lines
    assert "jax on net: failed: MemoryError" in lines
    assert "| numpy | 0.125 |" in lines


def test_an_accelerators_report_has_its_memory_and_no_peak():
    entries = {"sampan": Entry(step_seconds=[1], device_bytes=7e6), "b": Entry(step_seconds=[3])}
    run = Run({}, {"net": Result(10**9, entries, oracle=Entry(problem="not installed"))})
    lines = [" ".join(line.split()) for line in report.as_text(run).splitlines()]
    assert "| net | b | 3.00 | 3.00 to 3.00 | 1.00 |" in lines
    assert "| net | sampan | 1000.00 | - | - | - | - | 7 | - |" in lines
    assert "torch on net: not installed" in lines


def test_json_report(run):
    record = json.loads(report.as_json(run))["results"]["net"]
    assert record["speedup"] == {"peer": "torch", "median": 2, "lowest": 1, "highest": 3}
    assert record["entries"]["torch"]["step_seconds"] == [3, 2, 8]
    assert record["entries"]["torch"]["median_seconds"] == 3
    assert record["entries"]["jax"]["problem"] == "failed: MemoryError"
