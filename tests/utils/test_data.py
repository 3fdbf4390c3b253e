"""`sampan.utils.data`, against PyTorch's."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from helpers import assert_same

import sampan as sp
from sampan.utils.data import (
    DataLoader,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
    random_split,
)

Pair = namedtuple("Pair", ["left", "right"])


def loaders(t, **options):
    data = t.utils.data

    class Records(data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, n):
            return {"x": np.full(2, n, np.float32), "pair": Pair(n / 2, n > 1), "rest": (n, [n])}

    class Doubled(data.TensorDataset):
        def __getitem__(self, n):
            return super().__getitem__(n)[1] * 2

    class Counting(data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(range(5))

    tensors = t.arange(14.0).view(7, 2), t.arange(7)
    rows = data.TensorDataset(*tensors)
    return [
        data.DataLoader(rows, 3, num_workers=0, pin_memory=False),
        data.DataLoader(rows, 3, drop_last=True),
        data.DataLoader(rows, 2, sampler=[6, 0, 6]),
        data.DataLoader(rows, 3, collate_fn=len),
        data.DataLoader(data.Subset(data.Subset(rows, [5, 1, 3]), [2, 0]), 2),
        data.DataLoader(data.Subset(Doubled(*tensors), [4, 2, 1]), 2),
        data.DataLoader(Records(), 2, **options),
        data.DataLoader(Counting(), 2, **options),
        data.DataLoader(Counting(), 2, drop_last=True, **options),
        data.DataLoader(Counting(), None, **options),
        data.DataLoader(Counting() + Counting(), 3),
        data.DataLoader(Records(), None),
        data.DataLoader(rows + data.Subset(rows, [1]), batch_sampler=[[7, -1], [0]], **options),
        data.DataLoader(data.StackDataset(a=rows, b=range(7)), 4),
        data.DataLoader(rows, None, sampler=data.BatchSampler(range(7), 3, True)),
        data.DataLoader([OrderedDict(a=np.int32(n), b=[n, 0.5]) for n in range(3)], 2),
        *(
            data.DataLoader(rows, 2, sampler=data.DistributedSampler(rows, 3, 2, False, 0, drop))
            for drop in (False, True)
        ),
        data.DataLoader(tensors[0], 4),
    ]


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")  # each worker gives all of it
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pytorchs(workers, torch):
    both = (loaders(t, num_workers=workers) for t in (sp, torch))
    for ours, peer in zip(*both, strict=True):
        assert len(ours) == len(peer)
        assert_same(list(ours), list(peer))
    assert default_collate([(1, "a"), (2, "b")])[1] == ("a", "b")


def test_shuffling_changes_each_pass_and_follows_the_seed():
    def two_passes(generator=None):
        loader = DataLoader(TensorDataset(sp.arange(20)), 6, shuffle=True, generator=generator)
        return [sp.cat([x for (x,) in loader]).tolist() for _ in range(2)]

    first, second = two_passes()
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert two_passes(sp.Generator().manual_seed(0)) == [first, second]


@pytest.mark.parametrize("lengths", [[8, 3], [0.5, 0.3, 0.2]])
def test_random_split_deals_every_example_once(lengths, torch):
    parts = random_split(range(11), lengths)
    assert sorted(x for part in parts for x in part) == list(range(11))
    assert list(map(len, parts)) == list(
        map(len, torch.utils.data.random_split(range(11), lengths))
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TensorDataset(sp.ones(2), sp.ones(3)), "differ in their lengths"),
        (lambda: random_split(range(5), [2, 2]), "must add up"),
        (lambda: DataLoader([1], 0), "positive integer"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "not both"),
        (lambda: default_collate([[1], [1, 2]]), "pad them"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_positions_may_be_tensors():
    rows = sp.arange(12).reshape(3, 4)
    subset = Subset(TensorDataset(rows), sp.tensor([2, 0]))
    ((batch,),) = DataLoader(subset, 2)
    assert batch.tolist() == [[8, 9, 10, 11], [0, 1, 2, 3]]


def test_a_dataset_that_fetches_whole_batches_is_asked_to(torch):
    def batches(module):
        class Batched(module.Dataset):
            def __getitem__(self, position):
                return -1

            def __getitems__(self, positions):
                return [10 * x for x in positions]

        return [x.tolist() for x in module.DataLoader(module.Subset(Batched(), [3, 1, 2]), 2)]

    assert batches(sp.utils.data) == batches(torch.utils.data) == [[30, 10], [20]]


def test_a_subset_may_be_chosen_by_a_tensor():
    data = sp.utils.data
    subset = data.Subset(data.TensorDataset(sp.arange(12).view(4, 3)), sp.tensor([2, 0, 3]))
    batches = [rows[:, 0].tolist() for (rows,) in data.DataLoader(subset, batch_size=2)]
    assert batches == [[6, 0], [9]]


def test_random_samplers_draw_what_they_should():
    data = sp.utils.data
    order = list(data.RandomSampler(range(5), num_samples=12))
    assert sorted(order[:5]) == sorted(order[5:10]) == list(range(5))
    assert len(order) == 12
    assert set(data.RandomSampler(range(3), True, 50)) == {0, 1, 2}
    assert sorted(data.SubsetRandomSampler([9, 4, 7])) == [4, 7, 9]
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 2000)))
    np.testing.assert_allclose(counts / 2000, [0.25, 0, 0.75], atol=0.04)
    shares = [data.DistributedSampler(range(12), 3, rank) for rank in range(3)]
    assert sorted(x for share in shares for x in share) == list(range(12))
    before = list(shares[0])
    shares[0].set_epoch(1)
    assert list(shares[0]) != before


def test_rows_and_their_stack_follow_later_writes_and_gradients():
    table = sp.tensor(np.arange(24.0).reshape(12, 2))
    table[0].tolist()  # the first row that is taken goes the long way
    rows = [table[n] for n in range(-12, 0)]
    batch = sp.stack(rows)
    assert sp.stack([*rows[::-1], sp.ones_like(rows[0])])[-2:].tolist() == [[0, 1], [1, 1]]
    rows[3].add_(100)
    table[4] = -1
    assert batch.tolist() == np.arange(24.0).reshape(12, 2).tolist()
    assert sp.stack(rows).tolist() == table.tolist()
    assert table[3:5].tolist() == [[106, 107], [-1, -1]]
    weight = sp.ones((), dtype=sp.float64, requires_grad=True)
    table.mul_(weight).tolist()
    sp.stack(rows).sum().backward()
    assert weight.grad.item() == table.sum().item()


class Calling(sp.utils.data.Dataset):
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, n):
        return self.function(n)


@pytest.fixture
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_workers_run_ahead_and_end_when_the_loop_does(no_process_is_left):
    started = multiprocessing.Semaphore(0)
    waiting = sp.ones(300_000) * 2  # still on the tape at the fork, and larger than a pipe holds
    dataset = Calling(lambda n: (started.release(), waiting * n)[1], 100)
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=3))
    assert all(started.acquire(timeout=60) for _ in range(6))
    assert not started.acquire(timeout=0.05)
    assert [next(batches)[0, -1].item() for _ in range(9)] == list(range(0, 18, 2))


def test_each_worker_and_pass_has_its_own_random_numbers(no_process_is_left):
    def draws(n):
        return sp.rand(()).item(), random.random(), np.random.rand()

    def two_passes():
        loader = DataLoader(Calling(draws, 2), None, num_workers=2, generator=sp.Generator())
        return np.array([*loader, *loader])

    first = two_passes()
    assert len(np.unique(first)) == 12
    np.testing.assert_array_equal(two_passes(), first)


def test_persistent_workers_start_once_and_forget_an_unfinished_pass(no_process_is_left):
    def start(number):
        get_worker_info().dataset.starts.append(number)

    dataset = Calling(lambda n: (n, os.getpid(), dataset.starts))
    dataset.starts = []
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=start, persistent_workers=True)
    first = list(loader)
    next(iter(loader))
    assert list(loader) == first
    assert [(n, starts) for n, _, starts in first] == [(n, [n % 2]) for n in range(6)]
    assert get_worker_info() is None


def test_a_workers_error_comes_in_its_turn_and_the_pass_goes_on(no_process_is_left):
    batches = iter(DataLoader(Calling(lambda n: 6 // (n - 1), 3), None, num_workers=2))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError, match=r"worker 1:[\s\S]*6 // \(n - 1\)"):
        next(batches)
    assert list(batches) == [6]


@pytest.mark.parametrize(
    ("function", "timeout", "message"),
    [
        (lambda n: os.kill(os.getpid(), signal.SIGKILL), 0, "worker 0 was killed"),
        (lambda n: time.sleep(0.3), 0.02, "timed out"),
        (lambda n: sp.ones(1, requires_grad=True) * 2, 0, "gradients cannot flow"),
    ],
)
def test_a_failed_worker_is_reported(function, timeout, message, no_process_is_left):
    with pytest.raises(RuntimeError, match=message):
        list(DataLoader(Calling(function), num_workers=1, timeout=timeout))


@pytest.mark.parametrize(("method", "ending"), [("spawn", "SIGINT"), ("fork", "SIGKILL")])
def test_workers_end_with_their_parent(method, ending):
    """They hold its output open, so that `run` returns only when all have gone."""
    script = f"""
import os, signal, sampan as sp
signal.signal(signal.SIGINT, signal.default_int_handler)
for x in sp.utils.data.DataLoader(range(99), 2, num_workers=2, multiprocessing_context="{method}"):
    print(x.tolist(), flush=True)
    if x[0] == 2:
        os.killpg(0, signal.SIGINT) if "{ending}" == "SIGINT" else os.kill(os.getpid(), 9)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=120, start_new_session=True
    )
    assert done.stdout == b"[0, 1]\n[2, 3]\n"
    assert done.returncode == -getattr(signal, ending)
    assert done.stderr.count(b"Traceback") == (ending == "SIGINT")
