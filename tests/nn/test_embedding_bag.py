"""`EmbeddingBag` against PyTorch."""

import numpy as np
import pytest
from helpers import assert_close
from twins import differentiated, twins

import sampan as sp
from sampan import nn
from sampan.nn import functional as F

BAGS = np.array([[1, 4, 4, 0], [6, 6, 6, 6], [2, 6, 3, 1]])
OFFSETS = np.array([0, 0, 4, 8, 9, 12])  # empty bags first and last


@pytest.mark.parametrize("padding_idx", [None, -1])
@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_values_and_gradients_match_pytorch(pooling, padding_idx, mode, torch):
    pair = twins(torch, lambda nn: nn.EmbeddingBag(7, 5, mode=pooling, padding_idx=padding_idx))
    for layer in pair:
        layer.weight.data[2, :3] = layer.weight.data[1, :3] = 9  # a tie between different rows
    inputs = [BAGS, OFFSETS, *[sp.randn(3, 4).numpy()] * (pooling == "sum")]

    def results(library, layer, **options):
        def pool(bags, offsets, *weights):
            flat = [x.flatten() for x in weights]
            return [layer(bags, None, *weights), layer(bags.flatten(), offsets, *flat), layer(bags)]

        return differentiated(library, pool, inputs, [layer.weight], **options)

    assert_close(results(sp, pair[0], mode=mode), results(torch, pair[1]))


def test_new_numbers_of_bags_and_indices_share_a_trace():
    table = sp.randn(7, 5)

    def pool(indices, offsets):
        return [F.embedding_bag(indices, table, offsets, mode=x) for x in ("mean", "max")]

    compiled = sp.compile(pool)
    for length, offsets in [(12, OFFSETS), (9, [0, 2, 2]), (20, [0, 1, 5, 19]), (3, [0, 1, 1, 2])]:
        inputs = sp.randint(7, (length,)), sp.tensor(offsets)
        assert_close(compiled(*inputs), pool(*inputs))
    assert compiled.traces == 2


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_a_batch_without_indices_gives_zeros(pooling, mode):
    layer, nothing = mode(nn.EmbeddingBag(7, 5, mode=pooling)), sp.zeros(0, dtype=sp.int64)
    for result in layer(nothing, sp.tensor([0, 0])), layer(nothing.reshape(2, 0)):
        assert result.tolist() == [[0] * 5] * 2


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([0, 7, 1], [0, 1, 2], "index 7"),
        ([0, 1, 2], [1, 1, 2], "must start at 0"),
        ([0, 1, 2], [0, 2, 1], "must rise"),
        ([0, 1, 2], [0, 1, 4], "must rise"),
    ],
)
def test_bad_indices_and_offsets_are_errors(indices, offsets, message, mode):
    with pytest.raises(IndexError, match=message):
        mode(nn.EmbeddingBag(7, 5))(sp.tensor(indices), sp.tensor(offsets))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: nn.EmbeddingBag(7, 5, mode="min"), "'sum', 'mean' or 'max'"),
        (lambda x: nn.EmbeddingBag(7, 5, padding_idx=7), "padding_idx 7 is out of range"),
        (lambda x: nn.EmbeddingBag(7, 5)(x[0]), "and no offsets"),
        (lambda x: nn.EmbeddingBag(7, 5)(x, x[0]), "2-D input alone"),
        (lambda x: nn.EmbeddingBag(7, 5)(x, None, x.float()), "need mode 'sum'"),
        (lambda x: nn.EmbeddingBag(7, 5, mode="sum")(x, None, x[0].float()), "do not match"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(sp.tensor(BAGS))
