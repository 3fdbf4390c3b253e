"""`sampan.utils.data`, against PyTorch's."""

from collections import namedtuple

import numpy as np
import pytest
from helpers import assert_same

import sampan as sp
from sampan.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split

Pair = namedtuple("Pair", ["left", "right"])


def loaders(t):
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
        data.DataLoader(Records(), 2),
        data.DataLoader(Counting(), 2),
        data.DataLoader(tensors[0], 4),
    ]


def test_batches_are_pytorchs(torch):
    for ours, peer in zip(loaders(sp), loaders(torch), strict=True):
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
