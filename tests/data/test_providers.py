import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import sampan as sp
from sampan import data
from sampan.data import CacheType, Loader, integer_value, integer_value_sequence, provider
from sampan.data.providers import listed_files

NUMBER = {"x": integer_value(10**6)}


def stream_of(samples, input_types=NUMBER, is_train=False, **options):
    @provider(input_types, **options)
    def process(settings, filename):
        yield from samples

    return process(__file__, is_train=is_train)


def batches(stream, size=4, **options):
    loader = Loader(stream, stream.fields.values(), size, **options)
    return [dict(zip(stream.fields, (x.tolist() for x in batch), strict=True)) for batch in loader]


def numbers(loader):
    return [x for (batch,) in loader for x in batch.tolist()]


@pytest.mark.parametrize(
    ("kind", "samples", "expected"),
    [
        ("integer_value", [1, np.int32(2)], {"x": [1, 2]}),
        ("integer_value_sequence", [[1, 2], []], {"x": [[1, 2], [0, 0]], "x_lengths": [2, 0]}),
        (
            "integer_value_sub_sequence",
            [[[1], [2, 1]], [[2]]],
            {
                "x": [[[1, 0], [2, 1]], [[2, 0], [0, 0]]],
                "x_lengths": [2, 1],
                "x_inner_lengths": [[1, 2], [1, 0]],
            },
        ),
        ("dense_vector", [[1, 2, 3], np.ones(3)], {"x": [[1, 2, 3], [1, 1, 1]]}),
        (
            "dense_vector_sequence",
            [[[1, 2, 3]], []],
            {"x": [[[1, 2, 3]], [[0, 0, 0]]], "x_lengths": [1, 0]},
        ),
        (
            "dense_vector_sub_sequence",
            [[[[1, 2, 3]], []]],
            {"x": [[[[1, 2, 3]], [[0, 0, 0]]]], "x_lengths": [2], "x_inner_lengths": [[1, 0]]},
        ),
        (
            "sparse_binary_vector",
            [[0, 2], {1}],
            {"x": [[0, 2], [1, 0]], "x_weights": [[1, 1], [1, 0]]},
        ),
        (
            "sparse_binary_vector_sequence",
            [[[0, 2], [1]]],
            {"x": [[[0, 2], [1, 0]]], "x_weights": [[[1, 1], [1, 0]]], "x_lengths": [2]},
        ),
        (
            "sparse_binary_vector_sub_sequence",
            [[[[2], []]]],
            {
                "x": [[[[2], [0]]]],
                "x_weights": [[[[1], [0]]]],
                "x_lengths": [1],
                "x_inner_lengths": [[2]],
            },
        ),
        (
            "sparse_vector",
            [[(2, 0.5), (0, 3)], {1: 4.0}],
            {"x": [[2, 0], [1, 0]], "x_weights": [[0.5, 3], [4, 0]]},
        ),
        (
            "sparse_vector_sequence",
            [[[(2, 0.5)], []]],
            {"x": [[[2], [0]]], "x_weights": [[[0.5], [0]]], "x_lengths": [2]},
        ),
        (
            "sparse_vector_sub_sequence",
            [[[[(2, 0.5)]]]],
            {"x": [[[[2]]]], "x_weights": [[[[0.5]]]], "x_lengths": [1], "x_inner_lengths": [[1]]},
        ),
    ],
)
def test_each_type_becomes_its_tensors(kind, samples, expected):
    types = {"x": getattr(data, kind)(3)}
    assert batches(stream_of(samples, types, check=True)) == [expected]

    def forms(samples):
        stream = stream_of(samples, types)
        (batch,) = Loader(stream, stream.fields.values(), 4)
        return [(x.dtype, x.ndim) for x in batch]

    assert forms(samples)[0][0] == (sp.float32 if "dense" in kind else sp.int64)
    if kind not in ("integer_value", "dense_vector"):
        assert forms([[]]) == forms(samples)


def test_a_sparse_vector_through_an_embedding_bag_is_a_product_with_the_dense_one():
    stream = stream_of([[(3, 2.0), (0, -1.0)], [(1, 0.5)], []], {"x": data.sparse_vector(4)})
    ((ids, weights),) = Loader(stream, ["x", "x_weights"], 3)
    bag = sp.nn.EmbeddingBag(4, 2, mode="sum")
    dense = np.array([[-1, 0, 0, 2], [0, 0.5, 0, 0], [0, 0, 0, 0]], np.float32)
    result = bag(ids, per_sample_weights=weights).detach().numpy()
    np.testing.assert_allclose(result, dense @ bag.weight.detach().numpy(), rtol=1e-6)


def test_a_sample_is_a_tuple_or_a_dict_and_is_copied():
    def reused():
        words = np.zeros(1, np.int64)
        for number in range(2):
            words[0] = number
            yield {"y": number, "x": words} if number else (words, number)

    types = {"x": integer_value_sequence(2), "y": integer_value(2)}
    assert batches(stream_of(reused(), types)) == [
        {"x": [[0], [1]], "x_lengths": [1, 1], "y": [0, 1]}
    ]
    assert batches(stream_of([(0, 1)], [integer_value(2)] * 2)) == [{"1": [0], "2": [1]}]


def test_the_init_hook_runs_once_and_can_set_anything():
    calls = []

    def hook(settings, file_list, is_train, top):
        calls.append((file_list, is_train))
        settings.input_types, settings.top = {"x": integer_value(top)}, top
        settings.should_shuffle = False

    @provider(init_hook=hook)
    def process(settings, filename):
        yield from range(settings.top)

    loader = Loader(process(__file__, top=20), ["x"], 4)
    assert numbers(loader) == numbers(loader) == list(range(20))
    assert calls == [([__file__], True)]


@pytest.mark.parametrize(
    ("is_train", "should_shuffle", "is_shuffled"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_only_training_shuffles_unless_told(is_train, should_shuffle, is_shuffled):
    def make():
        return Loader(stream_of(range(30), NUMBER, is_train, should_shuffle=should_shuffle), "x", 4)

    loader = make()
    first, second = numbers(loader), numbers(loader)
    assert sorted(first) == sorted(second) == list(range(30))
    assert (first != sorted(first)) == (first != second) == is_shuffled
    assert numbers(make()) == first


@pytest.mark.parametrize(("least", "first"), [(-1, 50), (10, 10)])
def test_the_pool_grows_from_its_minimum_to_its_bound(least, first):
    read = []
    samples = (read.append(x) or x for x in range(500))
    stream = stream_of(samples, is_train=True, pool_size=50, min_pool_size=least)
    held = [len(read) - given for given, _ in enumerate(Loader(stream, "x", 1, prefetch=0))]
    assert (held[0], max(held)) == (first, 50)


def test_ten_times_the_data_take_the_same_memory():
    def peak(count, **options):
        samples = ([x % 50] * (1 + x % 40) for x in range(count))
        types = {"x": integer_value_sequence(50)}
        stream = stream_of(samples, types, is_train=True, pool_size=200, **options)
        tracemalloc.start()
        try:
            assert sum(len(x) for (x,) in Loader(stream, "x", 8, bucket_by="x")) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # what is imported on first use
    small = peak(1200)
    assert peak(12_000) < 1.2 * small
    assert peak(4000, cache=CacheType.CACHE_PASS_IN_MEM) > 2 * small


def test_the_cache_replays_whole_files_in_a_new_order():
    opened = []

    @provider(NUMBER, cache=CacheType.CACHE_PASS_IN_MEM, pool_size=5)
    def process(settings, filename):
        opened.append(filename)
        yield from range(40)

    loader = Loader(process(__file__), "x", 4, prefetch=0)
    next(iter(loader))  # a part of a pass must not be taken for all of it
    first, second = numbers(loader), numbers(loader)
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second
    assert len(opened) == 2


@pytest.mark.parametrize(
    ("may_exceed", "expected"), [(True, [[2, 3], [4, 4], [1]]), (False, [[2, 3], [4], [4, 1]])]
)
def test_weights_fill_a_batch(may_exceed, expected):
    stream = stream_of([2, 3, 4, 4, 1], calc_batch_size=int, can_over_batch_size=may_exceed)
    assert [batch["x"] for batch in batches(stream, 5)] == expected


def test_shards_of_a_weighted_stream_are_even_and_within_the_limit():
    samples = [1 + x % 5 for x in range(47)]
    stream = stream_of(samples, is_train=True, calc_batch_size=int, can_over_batch_size=False)
    shards = [[x["x"] for x in batches(stream, 9, shard=(index, 4))] for index in range(4)]
    assert len(set(map(len, shards))) == 1
    assert sorted(x for shard in shards for batch in shard for x in batch) == sorted(samples)
    assert max(sum(batch) for shard in shards for batch in shard) == 9


@pytest.mark.parametrize(
    ("kind", "sample", "message"),
    [
        ("integer_value", 3, "3 is not from 0 to 2"),
        ("integer_value", 1.5, "expected a whole number, not 1.5"),
        ("integer_value", "1", "expected a whole number, not '1'"),
        ("integer_value_sequence", [0, -1], "-1 is not from 0 to 2"),
        ("integer_value_sequence", 1, "expected a list, not 1"),
        ("integer_value_sub_sequence", [1], "expected a list, not 1"),
        ("dense_vector", [1, 2], r"expected 3 numbers, not \[1, 2\]"),
        ("dense_vector", [1, 2, float("nan")], "nan is not finite"),
        ("dense_vector_sequence", [[1, 2, 3], [1]], "expected rows of 3 numbers"),
        ("sparse_binary_vector", [1, 1], "the index 1 is given twice"),
        ("sparse_vector", [1, 2], r"expected \(index, value\) pairs"),
        ("sparse_vector", [(5, 1.0)], "5 is not from 0 to 2"),
    ],
)
def test_a_bad_sample_is_named_with_its_file_and_the_line_that_yielded_it(kind, sample, message):
    stream = stream_of([sample], {"x": getattr(data, kind)(3)}, check=True)
    where = r"test_providers.py, sample 1 \(yielded by .*test_providers.py, line \d+\)"
    with pytest.raises(ValueError, match=rf"{where}: input 'x' is {kind}\(3\), and {message}"):
        batches(stream)


@pytest.mark.parametrize("cache", list(CacheType))
def test_dropped_samples_are_counted_and_reported_once(cache, caplog):
    stream = stream_of([1, -1, 2, None], check=True, check_fail_continue=True, cache=cache)
    for _ in range(2):
        assert batches(stream) == [{"x": [1, 2]}]
        assert (stream.count, stream.dropped) == (2, 2)
    first, total = caplog.messages
    assert "sample 2" in first
    assert total == "process: dropped 2 of 4 samples"


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "process yielded no samples from .*test_providers.py$"),
        ([-1], {"check": True, "check_fail_continue": True}, "all 1 failed their checks"),
        ([None], {"check_fail_continue": True}, "expected a whole number"),
        ([{"y": 1}], {}, "it lacks 'x', and has 'y'"),
        ([1], {"input_types": [integer_value(2)] * 2}, "a value for each of 1, 2"),
        ([1], {"input_types": None}, "process needs input_types"),
        ([1], {"input_types": [integer_value]}, "process needs input_types"),
        ([9], {"calc_batch_size": int, "can_over_batch_size": False}, "one sample weighs 9"),
        ([1], {"calc_batch_size": str}, "calc_batch_size returned '1'"),
        ([1], {"pool_size": 0}, "pool_size must be positive or -1"),
        ([1], {"pool_size": 5, "min_pool_size": 6}, "raise pool_size"),
    ],
)
def test_mistakes_are_named(samples, options, message):
    with pytest.raises(ValueError, match=message):
        batches(stream_of(samples, **options))


def test_a_provider_that_raises_ends_training_with_its_error_and_its_file():
    stream = stream_of(((1 // x, 0) for x in [1, 1, 0]), [integer_value(2)] * 2)
    model = sp.nn.Embedding(2, 2)
    trainer = sp.Trainer(model, sp.optim.SGD(model.parameters()), compile=False)
    with pytest.raises(ZeroDivisionError) as caught:
        trainer.fit(Loader(stream, ["1", "2"], 1))
    assert caught.value.__notes__ == [f"while process read {__file__}, at sample 3"]


def test_a_split_is_seeded_and_the_same_in_every_pass():
    rest, held = stream_of(range(1000), is_train=True).split(0.1, seed=3)
    loader = Loader(held, "x", 50)
    chosen = sorted(numbers(loader))
    assert 70 < len(chosen) < 130
    assert sorted(numbers(loader)) == chosen
    assert sorted(numbers(Loader(rest, "x", 50, seed=9)) + chosen) == list(range(1000))
    assert numbers(Loader(stream_of(range(1000)).split(0.1, seed=4)[1], "x", 50)) != chosen


def test_a_list_is_read_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/more").mkdir(parents=True)
    names = ["data/a.txt", "data/more/b c.txt", "data/c.txt"]
    for name in ["a.txt", *names]:
        Path(name).touch()
    text = '\ufeffa.txt \r\n\r\n# a remark\r\n"more\\b c.txt"\r\ndata/c.txt'
    Path("data/train.list").write_bytes(text.encode())
    assert list(map(Path, listed_files(["data/train.list", "a.txt"]))) == [
        *map(Path, [*names, "a.txt"])
    ]
    Path("data/bad.list").write_text("a.txt\nlost.txt\n")
    with pytest.raises(ValueError, match=r"bad.list, line 2: there is no file data.lost.txt"):
        listed_files("data/bad.list")


def test_a_split_is_refused_where_places_mean_other_samples(write):
    @provider([integer_value(100)])
    def doubled_in_training(settings, filename):
        return [n for n in range(100) for _ in range(1 + settings.is_train)]

    path = write("")
    rest, held = doubled_in_training(path).split(0.2, 0, doubled_in_training(path, is_train=False))
    list(Loader(rest, ["1"], 50))
    with pytest.raises(ValueError, match=r"200 samples .* and then 100, .* give --valid"):
        list(Loader(held, ["1"], 50))
