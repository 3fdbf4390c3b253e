"""Row-sparse gradients and updates: the same numbers as dense ones, and no work on other rows."""

import copy
import re
import tracemalloc

import numpy as np
import pytest
from helpers import arrays_in, assert_close, assert_same
from hypothesis import given
from hypothesis import strategies as st

import sampan as sp
from sampan import nn, optim
from sampan.autograd import RowGradient
from sampan.core.deferred.programs import backend_at
from sampan.nn import functional as F

OPTIMIZERS = {
    "SGD": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True, "eps": 1e-2},
    "Adadelta": {},
    "Adam": {},
    "AdamW": {},
    "Adamax": {},
    "LARS": {"trust_coefficient": 0.5},
    "LAMB": {},
}


def training_step(layer, name="Adam"):
    group = {"params": [layer.weight], "lr": 0.1, "weight_decay": 0.1, "clip_norm": 2}
    optimizer = getattr(optim, name)([group | OPTIMIZERS[name]])

    def step(indices):
        optimizer.zero_grad()
        (layer(indices) - 1).square().sum().backward()
        nn.utils.clip_grad_value_(layer.weight, 3)
        norm = nn.utils.clip_grad_norm_(layer.weight, 4)
        optimizer.step()
        return norm

    return step


@given(st.lists(st.integers(0, 8), max_size=30))
def test_the_rows_are_the_dense_gradient_with_each_sum_in_one_place(numbers):
    table, indices = sp.zeros(9, 2, requires_grad=True), sp.tensor(numbers, dtype=sp.int64)
    upstream = sp.randint(1, 9, (len(numbers), 2)).float()
    F.embedding(indices, table, sparse=True).backward(upstream)
    (expected,) = sp.autograd.grad(F.embedding(indices, table), table, upstream)
    assert_same(table.grad.to_dense(), expected)
    assert table.grad.indices.tolist() == sorted(numbers)
    assert table.grad.rows.any(1).sum().item() == len(set(numbers))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(0.1)
def test_used_rows_move_as_a_table_of_only_those_would(name, mode, device):
    used = np.array([17, 3, 29, 0])
    large, small = nn.Embedding(30, 5, sparse=True), nn.Embedding(4, 5)
    small.weight.data = large.weight[used]
    expected = large.weight.detach().numpy()
    large.to(device)
    sparse_step, dense_step = mode(training_step(large, name)), training_step(small, name)
    for batch in np.array([[0, 1, 2, 3, 3, 3], [2, 0, 2, 1, 3, 0], [3, 1, 1, 0, 2, 2]]):
        assert_close(sparse_step(sp.tensor(used[batch])), dense_step(sp.tensor(batch)))
    assert_close(large.weight[used], small.weight)
    assert_same(np.delete(large.weight.detach().numpy(), used, 0), np.delete(expected, used, 0))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "peer_name", "settings"),
    [
        ("Adam", "SparseAdam", {"eps": 1e-12}),
        ("Adagrad", "Adagrad", {"eps": 1e-12}),
        ("SGD", "SGD", {"momentum": 0.9, "dampening": 0.3}),
    ],
)
def test_rows_that_come_and_go_match_pytorch(name, peer_name, settings, mode, torch):
    start = sp.randn(9, 5).numpy()

    def run(lib, name, mode):
        layer = lib.nn.EmbeddingBag(9, 5, sparse=True, padding_idx=8)
        layer.weight.data.copy_(lib.tensor(start))
        optimizer = getattr(lib.optim, name)(layer.parameters(), lr=0.1, **settings)

        @mode
        def step(bags):
            optimizer.zero_grad(set_to_none=False)
            (layer(bags) - 1).square().sum().backward()
            optimizer.step()

        for bags in [[1, 1], [2, 8]], [[5, 2], [0, 8]], [[1, 5], [5, 7]]:
            step(lib.tensor(bags))
        return layer.weight

    assert_close(run(sp, name, mode), run(torch, peer_name, lambda step: step))


def test_momentum_moves_a_table_that_a_step_with_zeroed_gradients_does_not_use():
    table = sp.zeros(2, 1, requires_grad=True)
    optimizer = optim.SGD([table], lr=1.0, momentum=0.5)
    F.embedding(sp.tensor([1]), table, sparse=True).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert table.tolist() == [[0], [-1.5]]


def twice(look_up, table, indices):
    look_up(indices[0]).sum().backward()
    return look_up(indices[1]) * look_up(indices[2])


def in_a_cell(look_up, table, indices):
    def cell(h, x):
        inner = sp.scan(lambda h, each: (h * look_up(each), None), h, x)[0]
        return (inner + look_up(x)).tanh(), None

    return sp.scan(cell, look_up(indices[0]), indices)[0]


def tied(look_up, table, indices):
    return look_up(indices) @ table.T


def sparse_then_dense_then_sparse(look_up, table, indices):
    look_up(indices[0]).sum().backward()
    table.sum().backward()
    return look_up(indices[1])


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (twice, RowGradient),
        (in_a_cell, RowGradient),
        (tied, sp.Tensor),
        (sparse_then_dense_then_sparse, sp.Tensor),
    ],
)
def test_gradients_add_up_and_stay_sparse_where_they_can(use, kind, mode):
    layer, indices = nn.Embedding(9, 5, padding_idx=1, sparse=True), sp.randint(9, (3, 4))
    twin = copy.deepcopy(layer)
    twin.sparse = False
    mode(lambda x: use(layer, layer.weight, x).square().sum().backward())(indices)
    use(twin, twin.weight, indices).square().sum().backward()
    grad = layer.weight.grad
    assert type(grad) is kind
    assert_close(grad.to_dense() if kind is RowGradient else grad, twin.weight.grad)


def test_a_computed_table_and_autograd_grad_get_dense_gradients():
    table, indices = sp.ones(3, 1, requires_grad=True), sp.tensor([2, 0, 2])
    (grad,) = sp.autograd.grad(F.embedding(indices, table, sparse=True).sum(), table)
    F.embedding(indices, table * 2, sparse=True).sum().backward()
    assert (grad.tolist(), table.grad.tolist()) == ([[1], [0], [2]], [[2], [0], [4]])


def test_gradients_accumulate_over_compiled_calls_of_any_size():
    layer = nn.Embedding(9, 5, sparse=True)
    collect = sp.compile(lambda x: layer(x).sum().backward())
    batches = [sp.randint(9, (size,)) for size in (4, 6, 3, 7, 5)]
    for batch in batches:
        collect(batch)
    counts = np.bincount(sp.cat(batches).numpy(), minlength=9)
    assert layer.weight.grad.to_dense().T.tolist() == [counts.tolist()] * 5
    assert collect.traces == 3


def test_a_bad_index_changes_nothing(mode):
    layer = nn.Embedding(30, 5, sparse=True)
    before = arrays_in(layer.weight)
    with pytest.raises(IndexError, match="30"):
        mode(training_step(layer))(sp.tensor([1, 2, 3, 4, 5, 30]))
    assert_same(layer.weight, before)


def test_rows_of_another_table_are_refused():
    grad = RowGradient(sp.tensor([0]), sp.ones(1, 5), (9, 5))
    with pytest.raises(ValueError, match=r"in a table of shape \(9, 5\)"):
        nn.Embedding(8, 5).weight.grad = grad


@pytest.mark.parametrize("name", OPTIMIZERS)
@sp.eager()
def test_an_eager_step_allocates_nothing_like_the_table(name):
    layer = nn.Embedding(50_021, 5, sparse=True)
    step, indices = training_step(layer, name), sp.randint(50_021, (6,))
    step(indices)
    tracemalloc.start()
    step(indices)
    layer.weight.data[indices] = 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < layer.weight.numel()  # a quarter of its bytes


@pytest.mark.skipif(backend_at(None).toolchain is None, reason="there is no C compiler")
@pytest.mark.parametrize(("name", "sparse"), [*((x, True) for x in OPTIMIZERS), ("Adam", False)])
def test_only_a_dense_step_has_a_kernel_that_runs_over_the_table(name, sparse):
    step = sp.compile(training_step(nn.Embedding(1009, 5, sparse=sparse), name))
    program = step.program(sp.randint(1009, (6,)))
    assert bool(re.search(r"\(1009, 5\)|\(5045\)", program)) is not sparse, program


def test_a_compiled_step_takes_batches_of_any_size():
    layer = nn.EmbeddingBag(30, 5, sparse=True)
    twin = copy.deepcopy(layer)
    compiled, eager = sp.compile(training_step(layer)), training_step(twin)
    for shape in [(2, 3), (5, 4), (9, 7), (3, 40)]:
        bags = sp.randint(30, shape)
        assert_close(compiled(bags), eager(bags))
    assert_close(layer.weight, twin.weight)
    assert compiled.traces == 2
