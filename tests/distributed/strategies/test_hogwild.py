"""Hogwild on real ranks, with real kernels: it relies on their updating state in place."""

import gc
import re

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn, optim
from sampan.distributed import Hogwild, world
from sampan.distributed.strategies import hogwild
from sampan.optim.optimizer import parameters_of
from sampan.training import Callback

SIZE = 4
RANKS = np.arange(SIZE)


class Tally(nn.Module):
    """Under SGD at rate 1, each update adds 1 to the row that its batch points at."""

    def __init__(self, rows=SIZE, sparse=True):
        self.table = nn.Embedding(rows, 4, sparse=sparse)
        self.table.weight.detach().zero_()

    def forward(self, which):
        return -self.table(which).sum(1).mean()

    def counts(self):
        return self.table.weight.detach().numpy()[:SIZE, 0].tolist()


class Each(Callback):
    def __init__(self, act):
        self.act = act

    def on_step(self, run, loss):
        self.act(run)


def tally(model, strategy, steps, act=lambda run: None, **plan):
    """Each rank's row of a batch is its own number."""
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    options = {"strategy": strategy, "callbacks": [Each(act)], "progress": False}
    trainer = sp.Trainer(model, optimizer, lambda x, _: x, **options)
    trainer.fit([(RANKS, RANKS)] * steps, **plan)
    return trainer


def two_machines():
    """Of one rank and of three."""
    group = world().split(0)
    group.machine = group.split(int(group.rank > 0))
    return group


def case_racing():
    model = Tally(rows=100_000)
    tally(model, Hogwild(), 150)
    return model.counts()


def test_ranks_that_race_on_different_rows_lose_no_update(ranks):
    assert ranks(SIZE)["racing"] == [[150] * SIZE] * SIZE


def case_assigning_data():
    def act(run):
        weight = run.model.table.weight
        with pytest.raises(RuntimeError, match=r"data\.copy_\(\)"):
            weight.data = weight.data.clone()

    model = Tally()
    tally(model, Hogwild(), 2, act)
    model.table.weight.data = model.table.weight.data + 1
    return model.counts()


def test_a_parameter_cannot_leave_the_shared_memory_while_it_trains(ranks):
    assert ranks(SIZE)["assigning_data"] == [[3] * SIZE] * SIZE


def case_unhindered():
    """Rank 0 stands still after one step until the others have made all of theirs."""
    model, seen = Tally(), []

    def act(run):
        if (run.rank, run.step) == (0, 1) or (run.rank and run.step == 5):
            world().barrier()
            seen.extend(model.counts() if run.rank == 0 else [])

    tally(model, Hogwild(), 5, act)
    return seen


def test_a_rank_sees_the_updates_of_others_who_do_not_wait_for_it(ranks):
    assert ranks(SIZE)["unhindered"][0] == [1, 5, 5, 5]


def with_synchronizer(kind, group=None, every=10):
    strategy = Hogwild(group)
    strategy.synchronizer = kind(strategy.group, every)
    return strategy


class Interrupted(hogwild.HogwildSynchronizer):
    """Adds to every weight between the gradient and the update, as another rank might."""

    def after_step(self, step):
        optimizer, (grads, max_grad_norm) = self._optimizer, self._deferred
        for parameter, grad in zip(parameters_of(optimizer), grads, strict=True):
            parameter.detach().add_(100)
            parameter.grad = grad
        self.program = self._compiled_update.program(optimizer, max_grad_norm)
        super().after_step(step)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_step_changes_the_present_weights_in_place(kind):
    def change_under(strategy, compile):
        sp.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 20))
        before = [x.detach().clone() for x in model.parameters()]
        options = {"strategy": strategy, "compile": compile, "max_grad_norm": 0.5}
        trainer = sp.Trainer(model, kind(model.parameters(), lr=0.1), progress=False, **options)
        trainer.fit([(sp.tensor([[3, 3], [7, 1]]), sp.tensor([0, 1]))])
        return [x.detach() - y for x, y in zip(model.parameters(), before, strict=True)]

    strategy = with_synchronizer(Interrupted)
    own_change = change_under("single", compile=False)
    assert_close(change_under(strategy, compile=True), [x + 100 for x in own_change], 1e-6)
    assert "scatter" in strategy.synchronizer.program
    assert not re.search(
        r"copy .*-> in", strategy.synchronizer.program
    )  # no result is written back whole


def case_machines():
    model, seen = Tally(), []

    def act(run):
        world().barrier()
        seen.append(model.counts())
        world().barrier()

    class InTurn(hogwild.HogwildSynchronizer):
        def _average_machines(self, is_quiet):
            world().barrier()  # so that an average has all updates of the step
            super()._average_machines(is_quiet)

    tally(model, with_synchronizer(InTurn, two_machines(), every=2), 3, act)
    return [*seen, model.counts()]


def test_machines_average_their_weights_periodically_by_their_sizes(ranks):
    small, *large = ranks(SIZE)["machines"]
    averaged, last = np.array([0.5, 1.5, 1.5, 1.5]), [0.75, 2.25, 2.25, 2.25]
    for seen, step in [(small, [1, 0, 0, 0]), *((x, [0, 1, 1, 1]) for x in large)]:
        assert seen == [step, averaged.tolist(), (averaged + step).tolist(), last]


def case_afterwards():
    model, views = Tally(), []
    earlier = model.state_dict()["table.weight"]
    trainer = tally(model, Hogwild(), 2, lambda run: views.append(model.state_dict()), epochs=3)
    traces = trainer._steps.update.traces, trainer.strategy.synchronizer._compiled_update.traces
    model.table.weight.detach()[world().rank] = -1
    world().barrier()

    def count_windows():
        gc.collect()
        tally(Tally(), Hogwild(), 1)
        return len(hogwild._windows[world().machine])

    del trainer
    with_a_view = count_windows()
    in_view = views[0]["table.weight"][:, 0].tolist()
    views.clear()
    return model.counts(), earlier[:, 0].tolist(), traces, in_view, (with_a_view, count_windows())


def test_parameters_are_private_again_afterwards_and_windows_last_while_in_use(ranks):
    for rank, (counts, earlier, traces, in_view, windows) in enumerate(ranks(SIZE)["afterwards"]):
        assert counts == earlier == [-1 if n == rank else 6 for n in range(SIZE)]
        assert traces == (1, 1)
        assert in_view == [6] * SIZE
        assert windows == (2, 1)


def case_resuming():
    tally(Tally(), Hogwild(), 2, out="run")
    model = Tally()
    tally(model, Hogwild(), 2, out="run", resume=True, epochs=3, save_every=1)
    return model.counts()


def test_a_checkpoint_has_every_rank_s_updates(ranks):
    job = ranks(SIZE)
    assert job["resuming"] == [[6] * SIZE] * SIZE
    model = Tally()
    tally(model, "single", 2, out=job.folder / "run", resume=True, epochs=4)
    assert model.counts() == [6.5] * SIZE  # alone, a step adds a quarter to each row


def case_new_group():
    first, second = Tally(), Tally()
    model = nn.ModuleList([first, second])
    model.forward = lambda which: first(which) + second(which)
    optimizer = optim.SGD(first.parameters(), lr=1.0)

    def act(run):
        if run.step == 1:
            optimizer.add_param_group({"params": second.parameters()})

    options = {"strategy": Hogwild(), "callbacks": [Each(act)], "progress": False}
    sp.Trainer(model, optimizer, lambda x, _: x, **options).fit([(RANKS, RANKS)] * 5)
    return first.counts(), second.counts()


def test_a_group_that_is_added_midway_is_shared_after_its_first_step(ranks):
    assert ranks(SIZE)["new_group"] == [([5] * SIZE, [4, 3, 3, 3])] * SIZE


def test_an_accelerator_is_refused(accelerator):
    with pytest.raises(ValueError, match=f"a parameter is on {accelerator}"):
        tally(Tally().to(accelerator), Hogwild(), 1)
