import gc
import random
import signal
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sampan as sp
from sampan import nn
from sampan.data import (
    CacheType,
    Dataset,
    Lengths,
    Loader,
    integer_value,
    integer_value_sequence,
    provider,
)
from sampan.training import Callback


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "sampan-loader"]


def lists(loader):
    return [[part.tolist() for part in batch] for batch in loader]


def numbered(count, **fields):
    return Dataset({"id": range(count), **fields})


def sentences(count, seed=0):
    lengths = np.random.default_rng(seed).lognormal(3, 0.6, count).astype(int) + 1
    return numbered(count, words=[[1] * length for length in lengths])


def test_sequences_are_padded_and_measured():
    data = Dataset({"words": [[1, 2], [], [3]], "tags": [[5, 6], [], [7]], "y": [0.5, 1, 2]})
    loader = Loader(data, ["words", Lengths("words"), "tags", "y"], 2, padding={"tags": -100})
    assert lists(loader) == [
        [[[1, 2], [0, 0]], [2, 0], [[5, 6], [-100, -100]], [0.5, 1]],
        [[[3]], [1], [[7]], [2]],
    ]
    assert [x.dtype for x in next(iter(loader))] == [sp.int64, sp.int64, sp.int64, sp.float32]
    assert len(loader) == 2


@given(st.lists(st.lists(st.lists(st.integers(1, 9), max_size=3), max_size=3), max_size=5))
def test_nested_sequences_match_padding_by_hand(values):
    values = [*values, [[1]]]
    fields = ["x", Lengths("x"), Lengths("x", 2)]
    for start, (padded, outer, inner) in zip(
        range(0, 6, 2), lists(Loader(Dataset({"x": values}), fields, 2, prefetch=0)), strict=False
    ):
        rows = values[start : start + 2]
        height = max([1, *map(len, rows)])
        width = max([1, *(len(word) for row in rows for word in row)])
        full = [row + [[]] * (height - len(row)) for row in rows]
        assert padded == [[word + [0] * (width - len(word)) for word in row] for row in full]
        assert outer == [len(row) for row in rows]
        assert inner == [[len(word) for word in row] for row in full]


def test_arrays_keep_their_type_and_their_own_axes():
    data = Dataset(
        {
            "ids": [np.array([]), np.array([4, 5], np.int32)],
            "frames": [np.ones((1, 2)), np.ones((2, 2))],
            "table": np.arange(6, dtype=np.uint8).reshape(2, 3),
        }
    )
    fields = ["ids", "frames", "table", Lengths("table"), Lengths("frames", 2)]
    ((ids, frames, table, widths, inner),) = Loader(data, fields, 2)
    assert (ids.dtype, frames.dtype, table.dtype) == (sp.int32, sp.float32, sp.uint8)
    assert frames.tolist() == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
    assert (widths.tolist(), inner.tolist()) == ([3, 3], [[2, 0], [2, 2]])


def test_collate_makes_the_batch_from_its_examples():
    data = Dataset({"text": ["a", "bb", "ccc"]})
    loader = Loader(data, (), 2, collate=lambda x: (np.array([len(t) for t in x["text"]]),))
    assert lists(loader) == [[[1, 2]], [[3]]]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        (["word"], {}, "no field 'word'; there are: words, text, mixed, y"),
        (["y"], {"padding": {"z": 1}}, "no field 'z'"),
        (["text"], {}, "'text' has values such as 'a'; a Vocabulary"),
        (["mixed"], {}, "not all nested equally deep"),
        ([Lengths("y")], {}, "'y' has no sequences"),
        (["y"], {"bucket_by": "y"}, "bucket_by needs sequences"),
        (["words"], {"padding": {"words": 0.5}}, "cannot be padded with 0.5"),
        (["y"], {"shard": (2, 2)}, "number of shards"),
        (["y"], {"shard": (0, 3)}, "2 examples are too few for 3 shards"),
        (["y"], {"prefetch": -1}, "prefetch must be"),
        ([], {}, "name the fields"),
    ],
)
def test_mistakes_are_named(fields, options, message):
    data = Dataset({"words": [[1], [2]], "text": ["a", "b"], "mixed": [[1], 2], "y": [0, 1]})
    with pytest.raises(ValueError, match=message):
        list(Loader(data, fields, 2, **options))


def test_the_order_depends_on_the_seed_and_the_pass_alone():
    def passes(seed):
        loader = Loader(numbered(50), ["id"], 8, shuffle=True, seed=seed)
        return [lists(loader) for _ in range(2)]

    def global_states():
        return sp.get_rng_state().tolist(), np.random.get_state()[1:3][1], random.getstate()

    before = global_states()
    first = passes(1)
    assert global_states() == before
    sp.manual_seed(5)
    assert passes(1) == first
    assert first[0] != first[1]
    assert passes(2)[0] not in first


@pytest.mark.parametrize("shuffle", [False, True])
def test_order_tells_where_each_example_went(shuffle):
    loader = Loader(sentences(50), ["id"], 8, shuffle=shuffle, bucket_by="words")
    for _ in range(2):
        seen = [x for (ids,) in lists(loader) for x in ids]
        assert loader.order() == seen != sorted(seen) == list(range(50))


def test_buckets_have_little_padding_and_differ_between_passes():
    loader = Loader(sentences(4000), ["id", "words"], 32, shuffle=True, bucket_by="words")
    first, second = lists(loader), lists(loader)
    cells = np.concatenate([np.ravel(words) for _, words in first])
    assert cells.mean() > 0.9  # at random it is a third
    assert len({frozenset(ids) for ids, _ in first} & {frozenset(ids) for ids, _ in second}) < 3
    widths = [len(words[0]) for _, words in first]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3


@given(st.integers(1, 4), st.integers(0, 30), st.integers(1, 5), st.booleans())
def test_shards_share_every_example_once_in_equally_many_batches(count, more, size, buckets):
    data = sentences(count + more)
    options = {"shuffle": True, "bucket_by": "words" if buckets else None, "prefetch": 0}
    loaders = [Loader(data, ["id"], size, shard=(x, count), **options) for x in range(count)]
    shards = [[ids for (ids,) in lists(loader)] for loader in loaders]
    assert sorted(x for shard in shards for ids in shard for x in ids) == list(range(len(data)))
    assert len({*map(len, shards), *map(len, loaders)}) == 1
    assert all(1 <= len(ids) <= max(size, 2) for shard in shards for ids in shard)


def test_the_worker_keeps_a_bounded_lead_on_its_own_thread():
    made, threads, third = [], set(), threading.Event()

    def collate(examples):
        made.append(examples["id"][0])
        threads.add(threading.current_thread())
        if len(made) == 3:
            third.set()
        return (np.array(examples["id"]),)

    batches = iter(Loader(numbered(100), (), 1, collate=collate, prefetch=2))
    next(batches)
    assert third.wait(30)
    for taken, _ in enumerate(batches, 2):
        assert len(made) <= taken + 2
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [(KeyError("lost"), KeyError, "lost"), (SystemExit(0), RuntimeError, r"called exit\(0\)")],
)
def test_a_worker_that_fails_ends_the_pass_with_the_cause(failure, kind, message):
    def collate(examples):
        if examples["id"] == [2]:
            raise failure
        return (np.array(examples["id"]),)

    seen = []
    with pytest.raises(kind, match=message):
        seen.extend(x.item() for (x,) in Loader(numbered(9), (), 1, collate=collate))
    assert seen == [0, 1]
    assert not workers()


def test_an_abandoned_pass_leaves_no_thread():
    for _ in Loader(numbered(100), ["id"], 1):
        assert len(workers()) == 1
        break
    assert not workers()


def test_ctrl_c_stops_a_worker_that_is_still_filling_its_pool(tmp_path):
    script = """
import itertools, sys, threading
from sampan.data import Loader, integer_value, provider

@provider([integer_value(2)], pool_size=-1)
def endless(settings, filename):
    try:
        print("reading", flush=True)
        yield from itertools.repeat(1)
    finally:
        print("closed")

try:
    for batch in Loader(endless("."), ["1"], 2):
        pass
except KeyboardInterrupt:
    print(threading.active_count(), "thread")
"""
    command = [sys.executable, "-c", script]
    if sys.platform == "win32":
        pytest.skip("Ctrl-C cannot be sent to one process")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            assert process.stdout.readline() == "reading\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == "closed\n1 thread\n"
        finally:
            process.kill()


ROWS = [([1 + x % 7] * (1 + x % 5), x % 2) for x in range(40)]
FIELDS = ["words", Lengths("words"), "y"]


class Network(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(9, 2)
        self.dropout = nn.Dropout(0.3)

    def forward(self, words, lengths):
        return nn.functional.sequence_pool(self.dropout(self.embed(words)), lengths, "sum", True)


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, loss):
        if run.step == self.step:
            raise OSError("power cut")


def fit(loader, out, crash_at=None, **length):
    sp.manual_seed(0)
    model = Network()
    optimizer = sp.optim.Adam(model.parameters(), 0.1)
    trainer = sp.Trainer(model, optimizer, callbacks=[Crash(crash_at)], compile=False)
    trainer.fit(loader, out=out, resume=True, save_every=4, **(length or {"epochs": 3}))
    return model.embed.weight.tolist()


def from_dataset(**options):
    data = Dataset({"words": [words for words, _ in ROWS], "y": [y for _, y in ROWS]})
    return Loader(data, FIELDS, 4, shuffle=True, bucket_by="words", **options)


def from_stream(**options):
    @provider({"words": integer_value_sequence(9), "y": integer_value(2)}, pool_size=9, **options)
    def noisy(settings, filename):
        for words, y in ROWS[:20]:
            yield [*words, settings.rng.integers(9)], y

    return Loader(noisy([__file__, __file__]), FIELDS, 4, bucket_by="words")


@pytest.mark.parametrize("crash_at", [5, 11, 21])
@pytest.mark.parametrize(
    "make", [from_dataset, from_stream, lambda: from_stream(cache=CacheType.CACHE_PASS_IN_MEM)]
)
def test_a_resumed_run_ends_as_an_unbroken_one(make, crash_at, tmp_path):
    with pytest.raises(OSError, match="power cut"):
        fit(make(), tmp_path / "broken", crash_at)
    assert not workers()
    assert fit(make(), tmp_path / "broken") == fit(make(), tmp_path / "whole")


def test_resuming_collates_only_the_last_of_the_batches_that_it_skips(tmp_path):
    calls = Counter()

    def counting(name):
        def collate(examples):
            calls[name] += 1
            return next(iter(Loader(examples, FIELDS, 4, prefetch=0)))

        return from_dataset(collate=collate)

    with pytest.raises(OSError, match="power cut"):
        fit(counting("first"), tmp_path, 9, epochs=1)
    fit(counting("second"), tmp_path, epochs=1)
    assert calls["second"] == 3  # the eighth, to compare, and the two that are left


def test_resuming_with_another_seed_is_refused(tmp_path):
    with pytest.raises(OSError, match="power cut"):
        fit(from_dataset(), tmp_path, 5)
    with pytest.raises(ValueError, match="the data differ"):
        fit(from_dataset(seed=1), tmp_path)
    assert not workers()


def test_a_run_that_ends_within_a_pass_leaves_no_thread(tmp_path):
    gc.disable()
    try:
        fit(from_dataset(), tmp_path, steps=2)
        assert not workers()
    finally:
        gc.enable()


def test_padding_that_collate_would_ignore_is_refused():
    with pytest.raises(ValueError, match="padding has no effect with collate"):
        Loader(Dataset({"x": [[1]]}), [], 1, padding={"x": -100}, collate=tuple)
