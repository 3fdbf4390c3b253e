"""Collectives on tensors between real ranks, against one process that has all the data."""

import functools
import time

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan.core.deferred.programs import backend_at
from sampan.distributed import Group, world
from sampan.distributed.collectives import (
    all_gather,
    all_reduce,
    own_part,
    replicated,
    start_sum,
)

DTYPES = [sp.float16, sp.bfloat16, sp.float32, sp.float64, sp.uint8, sp.int32, sp.int64]
WIDTHS = {1: [5], 2: [2, 3], 3: [4, 0, 1]}  # of each rank's part of a layer

JOBS = pytest.mark.parametrize("size", [2, 3])


def case_ranks_differ():
    """Only the second of two ranks builds C kernels. The third has any accelerator."""
    if (world().rank, world().size) != (1, 2):
        backend_at(None).toolchain, backend_at(None)._has_warned = None, True


def terms(rank, dtype):
    """Small whole numbers, whose sums are exact in every dtype."""
    values = (np.arange(6).reshape(2, 3) * (rank + 2) % 11, np.array(rank), np.zeros((0, 2)))
    return [sp.tensor(x).to(dtype) for x in values]


def case_buckets():
    def exchange(buckets):
        started = [start_sum([x.T if x.ndim else x for x in each], world()) for each in buckets]
        return [[x.float() for x in each.wait()] for each in started]

    device = sp.devices()[-1] if world().rank == 2 else "cpu"
    buckets = [[x.to(device) for x in terms(world().rank, dtype)] for dtype in DTYPES[:3]]
    others = [terms(world().rank, dtype) for dtype in DTYPES]
    return on_host([exchange(others), sp.compile(exchange)(buckets)])


@JOBS
def test_buckets_are_summed(ranks, size):
    each = zip(*(terms(rank, sp.float32) for rank in range(size)), strict=True)
    sums = [sum(x.numpy() for x in parts).T for parts in each]
    for eager, compiled in ranks(size)["buckets"]:
        assert_same(eager, [sums] * len(DTYPES))
        assert_same(compiled, [sums] * 3)


def case_background():
    """Between the start and the look, this thread makes no call to MPI."""
    started = start_sum([sp.ones(100_000)], world())
    (pending,) = started._started.value
    deadline = time.monotonic() + 120
    while (pending._destination != world().size).any() and time.monotonic() < deadline:
        time.sleep(0.002)
    seen = set(pending._destination.tolist())
    return seen, set(started.wait()[0].tolist())


@JOBS
def test_a_started_sum_goes_on_by_itself(ranks, size):
    assert ranks(size)["background"] == [({size}, {size})] * size


def on_host(tree):
    return [on_host(x) for x in tree] if isinstance(tree, list | tuple) else tree.cpu().numpy()


def recurrence(group, xs, first, second):
    """A cell's first layer is split by its outputs, and its second by its inputs."""
    sizes = WIDTHS[group.size]
    columns, rows = own_part(first, group, 1, sizes), own_part(second, group, 0, sizes)

    def cell(h, x):
        hidden = (replicated(h + x, group) @ columns).tanh()
        return all_reduce(hidden @ rows, group), all_gather(hidden, group, -1, sizes)

    h, ys = sp.scan(cell, xs[0], xs)
    return (h * h).sum() + (ys * sp.arange(5.0)).sum()


def whole_recurrence(group, xs, first, second):
    h, total = xs[0], 0
    for x in xs:
        hidden = ((h + x) @ first).tanh()
        h, total = hidden @ second, total + (hidden * sp.arange(5.0)).sum()
    return (h * h).sum() + total


def gradients(function, group, *inputs, twice=False):
    loss = function(group, *inputs)
    grads = sp.autograd.grad(loss, inputs, create_graph=twice)
    return [
        loss,
        *(sp.autograd.grad(sum((x * x).sum() for x in grads), inputs) if twice else grads),
    ]


def operands(steps):
    sp.manual_seed(steps)
    return [(sp.randn(x) / 2).requires_grad_() for x in ((steps, 2, 3), (3, 5), (5, 3))]


def case_partitioned():
    compiled = sp.compile(functools.partial(gradients, recurrence, world()))
    if world().rank == 0:  # so that its next trace has symbolic sizes, and the others' do not
        compiled.program(*operands(2))
    eager = functools.partial(gradients, recurrence, world(), *operands(3))
    results = [eager(), eager(twice=True), *(compiled(*operands(3)) for _ in range(2))]
    return on_host([[x.detach() for x in each] for each in results])


@JOBS
def test_a_partitioned_recurrence_has_the_whole_ones_gradients(ranks, size):
    once, twice = (gradients(whole_recurrence, None, *operands(3), twice=x) for x in (False, True))
    for results in ranks(size)["partitioned"]:
        assert_close(results, [once, twice, once, once])


def test_a_process_alone_needs_no_exchange():
    inputs = operands(3)
    expected = gradients(whole_recurrence, None, *inputs)
    assert_close(gradients(recurrence, Group(), *inputs), expected)
    assert_same(start_sum(inputs, Group()).wait(), inputs)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: start_sum([x, x.double()], Group()), TypeError, "one dtype.*float32.*float64"),
        (lambda x: start_sum([], Group()), TypeError, "but got none"),
        (lambda x: start_sum([x > 0], Group()), TypeError, "booleans cannot be summed"),
        (lambda x: all_gather(x, Group(), 1, [2]), ValueError, r"dimension 1 of its shape \(2, 3"),
        (lambda x: all_gather(x, Group(), 1, [3, 3]), ValueError, "each of 1 ranks"),
        (lambda x: own_part(x, Group(), 0, [3]), ValueError, "add up to dimension 0"),
    ],
)
def test_mistakes_are_explained(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(sp.ones(2, 3))
