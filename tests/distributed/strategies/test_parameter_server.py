"""Parameter servers against the single process, on real ranks."""

import functools
import itertools
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import arrays_in, assert_close, assert_same, examples
from hypothesis import given, settings
from hypothesis import strategies as st

import sampan as sp
from sampan import nn, optim
from sampan.distributed import ParameterServer, world
from sampan.distributed.group import Link, encode
from sampan.distributed.strategies.server import deal
from sampan.training import Callback

pytestmark = pytest.mark.slow


class Tagger(nn.Module):
    """Its table and its wide layer are large enough to be split, and `spare` gets no gradient."""

    def __init__(self, words=600):
        self.embed = nn.Embedding(words, 16, sparse=True)
        self.wide = nn.Linear(16, 300)
        self.out = nn.Linear(300, 3)
        self.gain = nn.Parameter(sp.tensor(1.5))
        self.spare = nn.Parameter(sp.ones(2))

    def forward(self, tokens):
        return self.out(self.wide(self.embed(tokens).mean(1)).tanh()) * self.gain


class Halving(optim.Optimizer):
    """A rule of the user's that needs whole tensors, and has an attribute of its own."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.keep = 0.5

    def initial_state(self, param, settings):
        return {"mean": sp.zeros_like(param)}

    def update(self, param, grad, state, settings):
        param.sub_(state["mean"].mul_(self.keep).add_(grad / grad.norm()), alpha=settings["lr"])


class Meddling(Callback):
    """Adds a group after one step, and clips one per parameter after the next."""

    def on_step(self, run, loss):
        if run.step == 1:
            run.optimizer.add_param_group({"params": run.model.wide.parameters(), "lr": 0.02})
        if run.step == 2:
            run.optimizer.param_groups[0]["clip_norm"] = 0.01


def two_groups(model):
    rest = [x for x in model.parameters() if x is not model.wide.weight]
    groups = [{"params": [model.wide.weight], "lr": 0.03, "weight_decay": 0.1}, {"params": rest}]
    return optim.AdamW(groups, lr=0.01)


THOROUGH = "groups and a joint norm"
# Each is an optimizer, and options for the Trainer.
RECIPES = {
    THOROUGH: (two_groups, {"max_grad_norm": 0.05}),
    "accumulated": (lambda x: optim.SGD(x.parameters(), 0.1, 0.9), {"accumulation": 2}),
    "LAMB": (lambda x: optim.LAMB(x.parameters(), 0.01), {}),
    "LARS": (lambda x: optim.LARS(x.parameters(), 1.0), {}),
    "clipped per parameter": (
        lambda x: optim.Adagrad([{"params": x.parameters(), "clip_norm": 0.01}], eps=1e-6),
        {},
    ),
    "own rule": (lambda x: Halving(x.parameters()), {}),
    "changed midway": (
        lambda x: optim.SGD(x.embed.parameters(), 0.5, 0.9),
        {"callbacks": [Meddling()]},
    ),
}


def batches():
    """One has fewer rows than there are workers, and one leaves the table's last piece alone."""
    rng = np.random.default_rng(0)
    forms = [(7, 600), (1, 600), (7, 5), (7, 600)]
    return [(rng.integers(words, size=(n, 4)), rng.integers(3, size=n)) for n, words in forms]


def train(recipe, strategy, compile=False, **plan):
    sp.manual_seed(1)
    model = Tagger().double()
    make_optimizer, options = RECIPES[recipe]
    optimizer = make_optimizer(model)
    trainer = sp.Trainer(
        model,
        optimizer,
        scheduler=optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        strategy=strategy,
        compile=compile,
        progress=False,
        **options,
    )
    records = trainer.fit(batches(), batches()[:1], **{"epochs": 2, **plan})
    losses = np.array([[record["loss"], record["valid_loss"]] for record in records])
    return arrays_in([model.state_dict(), optimizer.state_dict()["state"], losses])


@functools.cache
def alone(recipe):
    return train(recipe, "single")


def half_serving():
    return ParameterServer(servers=(world().size + 1) // 2)


def on_four_ranks(case):
    """Which is where there are two workers and two servers. Smaller jobs skip the case."""
    return lambda: case() if world().size == 4 else None


def case_recipes():
    recipes = RECIPES if world().size == 4 else [THOROUGH]
    return {recipe: train(recipe, half_serving()) for recipe in recipes}


@pytest.mark.parametrize(("size", "recipe"), [(3, THOROUGH), *((4, recipe) for recipe in RECIPES)])
def test_all_ranks_end_with_the_single_process_weights_state_and_losses(ranks, size, recipe):
    for outcome in ranks(size)["recipes"]:
        assert_close(outcome[recipe], alone(recipe))


@on_four_ranks
def case_one_server_compiled():
    strategy = ParameterServer(shares=range(1, world().size))
    return train(THOROUGH, strategy, compile=True)


def test_compiled_workers_with_unequal_shares(ranks):
    for outcome in ranks(4)["one_server_compiled"]:
        assert_close(outcome, alone(THOROUGH))


@on_four_ranks
def case_resuming():
    """From the single process's checkpoint, and to one that the test goes on from."""
    recipe = THOROUGH
    if world().rank == 0:
        train(recipe, "single", epochs=1, out="begun-alone")
    world().barrier()
    train(recipe, half_serving(), epochs=1, out="begun-with-servers")
    return train(recipe, half_serving(), out="begun-alone", resume=True)


def test_checkpoints_pass_between_strategies(ranks, tmp_path):
    job, recipe = ranks(4), THOROUGH
    assert_close(job["resuming"][0], alone(recipe))
    shutil.copytree(job.folder / "begun-with-servers", tmp_path / "run")
    assert_close(train(recipe, "single", out=tmp_path / "run", resume=True), alone(recipe))


def case_statistics():
    sp.manual_seed(1)
    model = Tagger().double()
    seen = []

    class Listening(Callback):
        def on_record(self, run, record):
            if record["event"] == "statistics":
                seen.extend(value for name, value in record.items() if "/" in name)

    strategy = ParameterServer() if world().size > 1 else None
    optimizer = optim.SGD(model.parameters(), 0.1)
    options = {"callbacks": [Listening()], "compile": False, "progress": False}
    sp.Trainer(model, optimizer, strategy=strategy, **options).fit(batches(), statistics_every=2)
    return np.array(seen)


def test_statistics_are_of_the_whole_gradient(ranks):
    assert_close(ranks(4)["statistics"][0], case_statistics())


@on_four_ranks
def case_bytes():
    """What each rank sends from the end of the first step to the end of the last."""
    model, sent, marks = Tagger(words=50_000), [], []
    model.requires_grad_(False).embed.requires_grad_()
    start_send = Link.start_send

    def counted(group, array, to, tag=0):
        if group is strategy.synchronizer._link:
            sent.append(array.nbytes)
        return start_send(group, array, to, tag)

    def received(group, array, source, tag=0):
        if group is strategy.synchronizer._link:
            sent.append(-array.nbytes)
        return start_receive(group, array, source, tag)

    class Marking(Callback):
        def on_step(self, run, loss):
            marks.append(len(sent))

    start_receive, strategy = Link.start_receive, half_serving()
    tokens = np.arange(16).reshape(8, 2).repeat(10, axis=1) * 3000  # 16 rows, ten times each
    optimizer = optim.Adam(model.parameters())
    options = {"callbacks": [Marking()], "compile": False, "progress": False}
    with mock.patch.multiple(Link, start_send=counted, start_receive=received):
        trainer = sp.Trainer(model, optimizer, strategy=strategy, **options)
        trainer.fit([(tokens, np.zeros(8, np.int64))] * 2)
    step = sent[marks[0] : marks[1]] if marks else []
    return sum(x for x in step if x > 0), -sum(x for x in step if x < 0)


def test_only_the_rows_in_use_travel_either_way(ranks):
    row, headers = 16 * 4 + 8, 2 * 430  # its values and its index; the JSON of two servers
    for pushed, pulled in ranks(4)["bytes"][:2]:
        assert 8 * row < pushed < 8 * row + headers  # this worker's rows
        assert 16 * row < pulled < 16 * row + headers  # those of both workers


class Tally(nn.Module):
    """Under SGD at rate 1, each update adds 1 to the weight that its rows point at."""

    def __init__(self, size):
        self.counts = nn.Parameter(sp.zeros(size))

    def forward(self, which):
        return -self.counts[which].mean()


def case_staleness():
    """Each worker's view of the teams' counts after each step. Rank 0 dawdles after its first."""
    workers = world().size - 1
    if workers < 2:
        return None
    seen, link = {}, Link.among(world())
    for staleness in (0, 2):
        model, views = Tally(2), seen.setdefault(staleness, [])

        class Watching(Callback):
            def on_step(self, run, loss, views=views, staleness=staleness):
                views.append(run.model.counts.tolist())
                if (run.rank, run.step) == (workers - 1, 1 + staleness):
                    link.start_send(encode("as far as the bound allows"), 0).wait()
                if (run.rank, run.step) == (0, 1):
                    link.receive_value(workers - 1)
                    time.sleep(0.2)  # time enough for the others to break it

        strategy = ParameterServer(worker_groups=2, staleness=staleness)
        options = {"callbacks": [Watching()], "compile": False, "progress": False}
        optimizer = optim.SGD(model.parameters(), lr=1.0)
        trainer = sp.Trainer(model, optimizer, lambda x, _: x, strategy=strategy, **options)
        which = np.minimum(np.arange(workers), 1)  # the teams are rank 0, and the others
        trainer.fit([(which, which)] * 8)
        views.append(model.counts.tolist())
    return seen


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("staleness", [0, 2])
def test_groups_run_ahead_of_a_slow_worker_exactly_as_far_as_the_bound(ranks, size, staleness):
    outcomes = [seen[staleness] for seen in ranks(size)["staleness"]]
    for *views, _ in outcomes[1:-1]:
        assert [fast for _, fast in views] == list(range(1, 9))  # its own updates are never late
        assert max(fast - slow for slow, fast in views) == staleness
    assert all(views[-1] == [8, 8] for views in outcomes)  # no update is lost, or made twice


def test_real_kernels_on_workers_and_servers(launch, tmp_path):
    job = launch(3, __file__, "with_kernels", cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    assert json.loads((tmp_path / "counts.json").read_text()) == [2.25, 0.75]


def with_kernels():
    model, which = Tally(2), np.array([0, 0, 0, 1])
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    trainer = sp.Trainer(model, optimizer, lambda x, _: x, strategy="parameter-server")
    trainer.fit([(which, which)] * 3)
    if world().rank == 2:  # the server, which ends with the weights too
        Path("counts.json").write_text(json.dumps(model.counts.tolist()))


@on_four_ranks
def case_groups_with_clipping():
    strategy = ParameterServer(servers=2, worker_groups=2)
    return train(THOROUGH, strategy)


def test_asynchronous_groups_clip_across_servers_and_end_alike(ranks):
    first, *others = ranks(4)["groups_with_clipping"]
    for outcome in others:
        assert_same(outcome, first)
    whole_numbers = {float(x) for x in first if not x.shape and float(x).is_integer()}
    assert whole_numbers == {16}  # Adam's steps: 8 of each group


@settings(max_examples=examples(60))
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 300), max_size=2).map(tuple), st.booleans()), max_size=8
    ),
    st.integers(1, 6),
)
def test_every_element_is_dealt_once_and_the_shards_are_balanced(parameters, servers):
    shapes, can_split = [x for x, _ in parameters], [x for _, x in parameters]
    shards = deal(shapes, can_split, servers)

    def size_of(piece):
        shape = shapes[piece.number]
        return math.prod(shape if piece.rows is None else (len(piece.rows), *shape[1:]))

    for number, shape in enumerate(shapes):
        rows = [piece.rows for shard in shards for piece in shard if piece.number == number]
        if rows != [None]:
            assert can_split[number]
            assert list(itertools.chain(*rows)) == list(range(shape[0]))
    whole = [size_of(piece) for shard in shards for piece in shard if piece.rows is None]
    loads = [sum(map(size_of, shard)) for shard in shards]
    assert max(loads) - min(loads) <= max(whole, default=0) + 2 * 300  # a row has up to 300


def test_one_large_table_is_shared_evenly_around_the_whole_parameters():
    shards = deal([(1000, 10), (20, 100), (30, 100)], [True, False, False], 3)
    assert [[piece.rows for piece in shard] for shard in shards] == [
        [range(200), None],
        [range(200, 500), None],
        [range(500, 1000)],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "need at least 2 ranks, but there are 1"),
        ({"servers": 0}, "servers must be a whole number from 1"),
        ({"staleness": 3}, "staleness needs worker_groups"),
        ({"staleness": -1}, "staleness must be a whole number from 0"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ParameterServer(**options)


def test_writing_to_weights_that_the_servers_hold_ends_the_job(launch):
    job = launch(2, __file__, "clamp")
    assert job.returncode
    assert "wrote to parameter 0, of shape (2,), while the servers held it" in job.stderr


def clamp():
    class Clamping(Callback):
        def on_step(self, run, loss):
            run.model.counts.detach().clamp_(max=0.5)

    model, which = Tally(2), np.zeros(2, np.int64)
    options = {"strategy": "parameter-server", "callbacks": [Clamping()], "compile": False}
    sp.Trainer(model, optim.SGD(model.parameters()), lambda x, _: x, **options).fit(
        [(which, which)] * 2
    )


def test_pserver_ranks_serve_a_script_that_they_never_see(launch, tmp_path):
    """A server is the launcher's rank 0, and the script's ranks count from 0."""
    script = (":", "-n", 2, sys.executable, __file__, "with_pservers")
    job = launch(2, "-m", "sampan", "pserver", *script, cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert outcome.pop("size") == 2
    assert "cannot apply Halving" in outcome.pop("own rule")
    assert "servers is 3, but the job has 2 pserver ranks" in outcome.pop("three")
    for recipe, arrays in outcome.items():
        assert_close([np.array(x) for x in arrays], alone(recipe))


def with_pservers():
    outcome = {"size": world().size}
    for recipe, compile in ("accumulated", True), ("LARS", False):
        outcome[recipe] = [x.tolist() for x in train(recipe, "parameter-server", compile)]
    with pytest.raises(TypeError) as own_rule:
        train("own rule", "parameter-server")
    with pytest.raises(ValueError, match="servers") as three:
        ParameterServer(servers=3)
    outcome |= {"own rule": str(own_rule.value), "three": str(three.value)}
    if world().rank == 0:
        Path("outcome.json").write_text(json.dumps(outcome))


def test_a_pserver_by_itself_says_how_to_use_it():
    job = subprocess.run(
        [sys.executable, "-m", "sampan", "pserver"], capture_output=True, text=True
    )
    assert job.returncode
    assert "mpiexec -n 4 python train.py : -n 2 sampan pserver" in job.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
