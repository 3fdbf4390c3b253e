"""Every operation of a `Group`, against what each rank can work out for itself."""

import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sampan
from sampan import Trainer, metrics, nn, optim
from sampan.distributed import Group, polling, world
from sampan.distributed.group import Link, encode
from sampan.distributed.strategies import STRATEGIES

VALUE = {"text": "naïve 船", "numbers": [1, 2.5, float("inf"), 2**70], "nothing": None}


def part_of(rank, dtype=np.float32):
    """Rank 0's is empty."""
    return (np.arange(rank * 6).reshape(rank, 2, 3) + rank).astype(dtype)


def case_sum():
    group = world()
    source, total = np.arange(100_000.0) * (group.rank + 1), np.empty(100_000)
    started = group._start_sum(source[::-1], total)
    count = group.sum(np.array(group.rank + 1))
    started.wait()
    return total, count


def case_broadcast():
    group = world()
    array = part_of(group.rank + 1, "timedelta64[s]")[0]  # like bfloat16, it makes no buffer
    group.broadcast(array, root=group.size - 1)
    return array, group.broadcast_value(VALUE if group.rank == 1 else object(), root=1)


def case_gather():
    group = world()
    return group.gather(part_of(group.rank)), group.gather_values([VALUE] * group.rank)


def case_split():
    half = world().split(world().rank % 2)
    return half.rank, half.gather_values(world().rank), half.machine.size


def case_messages():
    link = Link.among(world())
    if link.rank:
        link.start_send(part_of(link.rank), to=0, tag=link.rank).wait()
        return link.receive_value(tag=7)
    received = {}
    for _ in range(1, link.size):
        source, tag, nbytes = polling.wait_for(link.probe)
        received[source] = tag, np.empty(nbytes // 4, np.float32)
        link.start_receive(received[source][1], source, tag).wait()
    left_over = link.probe()
    for rank in received:
        link.start_send(encode(VALUE), to=rank, tag=7).wait()
    return received, left_over


def case_training_with_pickle_watched():
    from mpi4py import MPI

    uses = []
    MPI.pickle.__init__(lambda x, *_: uses.append(x) or pickle.dumps(x), pickle.loads)
    for strategy in sorted(STRATEGIES.keys() - {"single"}):
        model, batches = nn.Linear(2, 3), [(np.eye(2, dtype=np.float32), np.arange(2))] * 3
        optimizer = optim.Adam(model.parameters())
        options = {"metrics": [metrics.Accuracy()], "compile": False, "progress": False}
        trainer = Trainer(model, optimizer, strategy=strategy, **options)
        for epochs in (1, 2):
            trainer.fit(batches, batches, epochs=epochs, out=strategy, resume=True)
    world().communicator.allgather("bait")
    return uses


def test_no_pickle_crosses_the_network(ranks):
    """mpi4py's pickler sees only the test's own bait, and what ranks run has no other.

    PyTorch's files and object collectives are pickles, and so are a `DataLoader`'s local pipes.
    """
    assert ranks(3)["training_with_pickle_watched"] == [["bait"]] * 3
    root = Path(sampan.__file__).parent
    for path in {*root.rglob("*.py")} - {*root.glob("compat/*.py"), root / "utils/data/workers.py"}:
        source = path.read_text("utf-8")
        assert not re.search(r"^\s*(import|from) (pickle|marshal)\b", source, re.M)


def test_sums(ranks):
    for total, count in ranks(3)["sum"]:
        np.testing.assert_array_equal(total, np.arange(100_000.0)[::-1] * 6)
        assert count == 6


def test_broadcasts(ranks):
    for array, value in ranks(3)["broadcast"]:
        np.testing.assert_array_equal(array.astype(np.float32), part_of(3)[0])
        assert value == VALUE


def test_gathers_unequal_parts(ranks):
    for parts, values in ranks(3)["gather"]:
        assert values == [[], [VALUE], [VALUE, VALUE]]
        for rank in range(3):
            np.testing.assert_array_equal(parts[rank], part_of(rank), strict=True)


def test_splits(ranks):
    assert ranks(3)["split"] == [(0, [0, 2], 2), (0, [1], 1), (1, [0, 2], 2)]


def test_messages(ranks):
    (received, left_over), *replies = ranks(3)["messages"]
    assert (left_over, replies) == (None, [(0, VALUE)] * 2)
    for rank in (1, 2):
        assert received[rank][0] == rank
        np.testing.assert_array_equal(received[rank][1], part_of(rank).ravel())


def test_a_process_outside_a_launcher_is_a_group_of_one():
    group, array = world(), part_of(2)
    assert (group.rank, group.size, group.machine.size, group.split(3).size) == (0, 1, 1, 1)
    group.barrier()
    group.broadcast(array)
    np.testing.assert_array_equal(group.sum(array), part_of(2))
    np.testing.assert_array_equal(group.gather(array), [part_of(2)])
    assert [group.broadcast_value(VALUE)] == group.gather_values(VALUE) == [VALUE]


@pytest.mark.parametrize(("is_crowded", "first_nap"), [(True, 0.0005), (False, 0.05)])
def test_a_long_wait_sleeps_and_a_short_one_does_not(monkeypatch, is_crowded, first_nap):
    """On a clock of the test's own, by which a poll takes 10 microseconds."""
    clock, naps = SimpleNamespace(now=0.0), {}

    def poll():
        clock.now += 1e-5
        return clock.now > 10

    def sleep(seconds):
        naps[clock.now] = seconds
        clock.now += seconds

    clock.perf_counter, clock.sleep = lambda: clock.now, sleep
    monkeypatch.setattr(polling, "time", clock)
    monkeypatch.setattr(polling, "_yield_core", lambda: None)
    monkeypatch.setattr(polling, "is_crowded", is_crowded)
    polling.wait_for(poll)
    assert min(naps) == pytest.approx(first_nap, abs=2e-5)
    assert sum(naps.values()) > 9.8
    assert all(nap <= waited / 20 + 1e-9 for waited, nap in naps.items())


def test_arrays_that_mpi_would_get_wrong_are_refused():
    with pytest.raises(TypeError, match="cannot sum bool"):
        Group().sum(np.ones(2, bool))
    with pytest.raises(ValueError, match="give a contiguous one"):
        Group()._start_gather(np.ones(2), np.ones(4)[::2])
