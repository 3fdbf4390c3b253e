"""The Trainer on several ranks, and `allreduce`, against one process and against NumPy."""

import contextlib
import functools
import io
import json
import math
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from division_cases import CASES, Centred, assert_as_written_out, contrastive, trained, weights_of
from helpers import ON_NUMPY

import sampan as sp
from sampan import nn, optim
from sampan.core.deferred.programs import Programs
from sampan.data import ImageLoader, Images
from sampan.distributed import AllReduce, Group, ParameterServer, Partition, world
from sampan.distributed.strategies import allreduce
from sampan.formats import Snapshot
from sampan.ir.node import mode
from sampan.metrics import F1, Accuracy, Metric, Perplexity
from sampan.nn import functional as F
from sampan.training import Callback, EarlyStopping
from sampan.training.batches import Axes
from sampan.training.replicas import Division

pytestmark = pytest.mark.on_numpy

# Each job, as its number of ranks and its variables. Most cases run only in those that they name.
JOBS = {"2": (2, ON_NUMPY), "3": (3, ON_NUMPY), "4": (4, ON_NUMPY), "kernels": (2, {})}


def on(*jobs):
    return lambda case: lambda: case() if os.environ["JOB"] in jobs else None


@pytest.fixture(scope="module")
def job(ranks):
    def outcomes(name):
        size, variables = JOBS[name]
        return ranks(size, JOB=name, **variables)

    return outcomes


class Tagger(nn.Module):
    """With a sparse table, a frozen layer and a layer that is never used."""

    def __init__(self):
        self.table = nn.Embedding(30, 4, sparse=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.out = nn.Linear(4, 3)

    def forward(self, tokens):
        return self.out(self.frozen(self.table(tokens)).tanh()).transpose(1, 2)


class Reader(nn.Module):
    """Time comes first. On two rows, its state is (2, 2, 2)."""

    def __init__(self):
        self.table = nn.Embedding(7, 3)
        self.rnn = nn.LSTM(3, 2, num_layers=2)
        self.out = nn.Linear(2, 7)

    def forward(self, tokens, state):
        hidden, state = self.rnn(self.table(tokens), state)
        return self.out(hidden).permute(0, 2, 1), state


def tagged(*sizes):
    """Rows count unequally many targets, and the first of each batch none."""
    random, batches = np.random.default_rng(1), []
    for size in sizes:
        targets = np.where(random.random((size, 5)) < 0.3, -100, random.integers(3, size=(size, 5)))
        targets[0] = -100 if size > 1 else 1
        batches.append((random.integers(30, size=(size, 5)), targets))
    return batches


def points(*sizes):
    random = np.random.default_rng(2)
    return [tuple(random.standard_normal((n, x), np.float32) for x in (6, 2)) for n in sizes]


def text():
    return [tuple(x) for x in np.random.default_rng(3).integers(7, size=(6, 2, 3, 4))]


def trainer_of(kind, strategy=None, lr=0.05, algorithm=optim.Adam, **options):
    sp.manual_seed(world().rank if strategy is None else 0)  # only rank 0's start may count
    model = kind()
    optimizer = algorithm(model.parameters(), lr)
    return sp.Trainer(model, optimizer, strategy=strategy, **{"progress": False} | options)


def regression(strategy=None, lr=0.1, **options):
    options = {"loss": F.mse_loss, "compile": False} | options
    return trainer_of(lambda: nn.Linear(6, 2, bias=False), strategy, lr, optim.SGD, **options)


def results(trainer, *arguments, **options):
    records = trainer.fit(*arguments, **options)
    scores = [[x for name, x in record.items() if name != "seconds"][1:] for record in records]
    return {name: x.numpy() for name, x in trainer.model.state_dict().items()}, scores


def with_reference(run):
    """What `run(strategy)` gives on all ranks together, and on rank 0 what it gives alone."""
    return run(None), None if world().rank else run("single")


def assert_as_alone(outcomes):
    weights, scores = outcomes[0][1]
    for (own_weights, own_scores), _ in outcomes:
        assert own_scores == outcomes[0][0][1]
        np.testing.assert_allclose(own_scores, scores, rtol=1e-5)
        for name, expected in weights.items():
            np.testing.assert_array_equal(own_weights[name], outcomes[0][0][0][name])
            np.testing.assert_allclose(own_weights[name], expected, atol=2e-6, err_msg=name)


def refusal(action):
    try:
        action()
    except (ValueError, FloatingPointError, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


@on(*JOBS)
def case_plain():
    def run(strategy):
        trainer = trainer_of(Tagger, strategy, max_grad_norm=0.1, metrics=[Accuracy()])
        return results(trainer, tagged(7, 7, 2, 1), tagged(5), epochs=2)

    return with_reference(run)


@pytest.mark.parametrize("name", JOBS)
def test_ranks_end_with_the_weights_and_records_of_one_process(job, name):
    assert_as_alone(job(name)["plain"])


@on("3")
def case_accumulation():
    def run(strategy):
        trainer = trainer_of(Tagger, strategy, accumulation=2, max_grad_norm=0.1, compile=False)
        return results(trainer, tagged(1, 9, 4, 2, 5), epochs=2)

    return with_reference(run)


@on("2")
def case_five_examples():
    return with_reference(lambda x: results(regression(x), points(2, 2, 1), epochs=2))


@on("3")
def case_unequal_shares():
    def run(strategy):
        seen = []

        def loss(output, target):
            seen.append(len(target))
            return F.mse_loss(output, target)

        trainer = regression(strategy or AllReduce(shares=[5, 1, 2]), loss=loss)
        outcome = results(trainer, points(16, 16), points(16))
        assert seen[-1] == (16 if strategy else (10, 2, 4)[world().rank])
        return outcome

    return with_reference(run)


class Branching(nn.Module):
    def __init__(self):
        self.usual, self.rare = nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        is_rare = x[:, :1] > 1
        return sp.where(is_rare, self.rare(x), self.usual(x)) if is_rare.any() else self.usual(x)


@on("2")
def case_branches():
    def run(strategy):
        trainer = trainer_of(Branching, strategy, loss=F.mse_loss, compile=False)
        return results(trainer, points(*[4] * 8))

    return with_reference(run)


@on("2")
def case_loss_that_divides_by_its_count():
    def loss(output, target):
        return ((output - target).square() * (target > 0)).sum() / (target > 0).sum()

    def run(strategy):
        [(inputs, targets)] = points(4)
        targets[:2] = -1
        trainer = regression(strategy, loss=loss, count=lambda x: (x > 0).sum())
        return results(trainer, [(inputs, targets)], [(inputs, targets)], epochs=2)

    return with_reference(run)


@on("3")
def case_time_first_state():
    def run(strategy):
        trainer = trainer_of(Reader, strategy, stateful=True, batch_dim=1, compile=False)
        return results(trainer, text(), text()[:2])

    return with_reference(run)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("3", "accumulation"),
        ("2", "five_examples"),
        ("3", "unequal_shares"),
        ("2", "branches"),
        ("2", "loss_that_divides_by_its_count"),
        ("3", "time_first_state"),
    ],
)
def test_a_harder_run_also_matches_one_process(job, name, case):
    assert_as_alone(job(name)[case])


@on("2")
def case_buckets():
    """Each layer fills a bucket. They were made in another order than they run in."""

    class Layers(nn.Module):
        def __init__(self):
            self.last, self.first, self.middle = (
                nn.Linear(*x, bias=False) for x in ((5, 2), (6, 3), (3, 5))
            )

        def forward(self, x):
            return self.last(self.middle(self.first(x)))

    class Noting(Group):
        def _start_sum(self, source, destination):
            if source.dtype == np.float32:
                sizes.append(source.size)
            return super()._start_sum(source, destination)

    sizes, strategy = [], AllReduce(Noting(world().communicator))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allreduce, "BUCKET_BYTES", 8)
        trainer_of(Layers, strategy, loss=F.mse_loss).fit(points(4))
    return sizes


def test_buckets_leave_in_the_order_of_the_backward_pass(job):
    assert job("2")["buckets"] == [[1 + 5 * 2, 3 * 5, 6 * 3]] * 2  # the loss rides in the first


class Signal(Callback):
    def __init__(self, step, rank):
        self.at = step, rank

    def on_step(self, run, loss):
        if (run.step, run.rank) == self.at:
            signal.raise_signal(signal.SIGTERM)


def reader(strategy, *callbacks):
    options = {"stateful": True, "batch_dim": 1, "compile": False, "callbacks": callbacks}
    return trainer_of(Reader, strategy, **options)


@on("3")
def case_resuming():
    """On three ranks, then on two, then on one, and then on three again."""
    rank, pair = world().rank, world().split(int(world().rank == 2))
    stages = [
        (3, None, Signal(2, 2)),
        (2, AllReduce(pair), Signal(3, 1)),
        (1, "single", Signal(5, 0)),
    ]
    ends = []
    for size, strategy, interruption in stages:
        if rank < size:
            fit = reader(strategy, interruption).fit
            ends.append(refusal(functools.partial(fit, text(), epochs=2, out="run", resume=True)))
        world().barrier()
    assert ends == ["SystemExit: 143"] * (3 - rank)

    def run(strategy):
        directory = {} if strategy else {"out": "run", "resume": True}
        return results(reader(strategy), text(), epochs=2, **directory)

    return with_reference(run)


def test_a_signal_to_one_rank_saves_a_checkpoint_that_any_number_resume(job):
    assert_as_alone(job("3")["resuming"])


@on("2")
def case_callbacks():
    class Watch(Callback):
        def on_step(self, run, loss):
            losses.append(loss)

    class Printing(Callback):
        on_every_rank = False

        def on_end(self, run):
            print("the end")

    losses, out, printed = [], Path(f"seen-from-{world().rank}"), io.StringIO()
    trainer = regression(callbacks=[Watch(), Printing(), EarlyStopping(2, 9.0)], progress=True)
    trainer.scheduler = optim.lr_scheduler.ReduceLROnPlateau(
        trainer.optimizer, factor=0.5, patience=0, threshold=0.9
    )
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        records = trainer.fit(points(4, 3), points(3), epochs=9, out=out)
    return (
        losses,
        records,
        trainer.optimizer.param_groups[0]["lr"],
        out.exists(),
        printed.getvalue(),
    )


def test_callbacks_and_schedules_act_alike_and_only_rank_0_writes(job):
    first, second = job("2")["callbacks"]
    losses, records, rate, has_files, printed = first
    assert second == (losses, records, rate, False, "")
    assert (len(losses), rate, has_files) == (6, 0.025, True)
    assert printed.count("epoch") == 3
    assert printed.endswith("the end\n")
    lines = (job("2").folder / "seen-from-0/metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == records
    assert Snapshot.load(job("2").folder / "seen-from-0/best.safetensors").tensors.keys() == {
        "weight"
    }


@on("2")
def case_stop():
    class Stop(Callback):
        def on_step(self, run, loss):
            if (run.step, run.rank) == (3, 1):
                run.stop()

    strategies = None, AllReduce(exchange_every=2)
    trainers = [regression(x, callbacks=[Stop()]) for x in strategies]
    return [x.fit(points(*[2] * 9), points(2), valid_every=5)[-1]["step"] for x in trainers]


def test_one_rank_stops_all_at_their_next_meeting(job):
    assert job("2")["stop"] == [[3, 5]] * 2


@on("2")
def case_refusals():
    rank, batches = world().rank, points(4, 4)
    other_inputs = [(inputs + rank, targets) for inputs, targets in batches]
    poisoned = points(4, 4)
    poisoned[1][0][3] = np.nan  # a row of rank 1's
    diverging, clean = regression(compile=True), regression()
    clean.fit(batches[:1])
    refusals = {
        "inputs": lambda: regression().fit(other_inputs),
        "length": lambda: regression().fit(batches[: 2 - rank]),
        "evaluation": lambda: regression().evaluate(batches[: 2 - rank]),
        "axis": lambda: regression(batch_dim=1).fit(batches),
        "count": lambda: regression(count=lambda target: 1).fit(batches),
        "contrastive": lambda: regression(loss=contrastive).fit(batches),
        "mixing": lambda: trainer_of(lambda: Centred(6, 2), loss=F.mse_loss).fit(batches),
        "time": lambda: trainer_of(Reader, stateful=True, batch_dim=0).fit(text()),
        "scoring": lambda: regression(count=lambda target: 1).evaluate(batches),
        "diverged": lambda: diverging.fit(poisoned),
    }
    messages = {name: refusal(action) for name, action in refusals.items()}
    return messages, (diverging.model.weight - clean.model.weight).abs().max().item()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("inputs", "ranks 0 and 1 differ in the batch for step 1"),
        ("length", "ranks 0 and 1 differ in the batch for step 2"),
        ("evaluation", "ranks 0 and 1 differ in their evaluation batches"),
        ("axis", "cannot divide a batch of shapes (4, 6), (4, 2) along the axes (1, 1)"),
        ("count", "count gives 1 for some rows, but 2 for their halves"),
        ("scoring", "count gives 1 for some rows, but 2 for their halves"),
        ("contrastive", "as in a contrastive loss"),
        ("mixing", "the model's output for one example depends on the others"),
        ("time", "with batch_dim=0 (without it, the axis is found)"),
        ("diverged", "FloatingPointError: the loss at step 2 is not finite"),
    ],
)
def test_all_ranks_refuse_alike(job, name, message):
    for messages, _ in job("2")["refusals"]:
        assert message in messages[name]


def test_a_loss_that_is_not_finite_on_one_rank_updates_none(job):
    assert all(difference < 1e-6 for _, difference in job("2")["refusals"])


@on("2", "3")
def case_any_loss():
    """Two ranks take a batch each step. Three run eagerly, and accumulate parts with few rows."""
    is_eager = world().size == 3
    return {
        name: trained(case, (2, 6) if is_eager else (8,), compile=not is_eager)
        for name, case in CASES.items()
    }


@pytest.mark.parametrize("name", ["2", "3"])
@pytest.mark.parametrize("case", CASES)
def test_any_loss_and_layout_gives_the_update_of_one_process(job, name, case):
    for outcomes in job(name)["any_loss"]:
        assert_as_written_out(outcomes[case], CASES[case])


STRATEGIES = {
    "servers": ParameterServer,
    "partition": lambda: Partition(group_size=2),
    "fp16": lambda: AllReduce(compression="fp16"),
    "top-k": lambda: AllReduce(compression="top-k"),
    "allreduce": AllReduce,
}
EXACT = [(x, y) for x in ("servers", "partition") for y in ("two counts", "penalty", "root")]


@on("4")
def case_any_loss_by_any_strategy():
    return [trained(CASES[case], strategy=STRATEGIES[name]()) for name, case in EXACT]


def test_servers_and_partitions_divide_a_loss_too(job):
    for outcomes in job("4")["any_loss_by_any_strategy"]:
        for outcome, (_, case) in zip(outcomes, EXACT, strict=True):
            assert_as_written_out(outcome, CASES[case])


class Headstrong(nn.Module):
    """A rank may read values, and its rows decide which layers it uses, and in what order."""

    def __init__(self, reads):
        self.first, self.left, self.right = (nn.Linear(4, 4) for _ in range(3))
        self.reads, self.calls = reads, 0

    def forward(self, x):
        self.calls += 1
        hidden = self.first(x) * self.calls
        if self.reads:
            hidden.sum().item()
        output, is_left = sp.zeros_like(hidden), x[:, 0] > 0
        branches = [(self.left, is_left), (self.right, ~is_left)]
        for layer, rows in branches[:: 1 if is_left[0] else -1]:
            if rows.any():
                output = output + layer(hidden) * rows[:, None]
        return output


def headstrong(strategy, reads):
    sp.manual_seed(0)
    model, x = Headstrong(reads), sp.randn(3, 12, 4)
    x[:, :, 0] = sp.tensor([[1] * 6 + [-1] * 6, [1, -1] * 3 + [-1, 1] * 3, [1] * 12])
    optimizer = optim.SGD(model.parameters(), 0.05, weight_decay=0.1)
    loss = lambda o, t: (o - t).square().mean()  # noqa: E731
    trainer = sp.Trainer(model, optimizer, loss, strategy=strategy, progress=False)
    trainer.fit([(each, each.flip(1)) for each in x])
    return weights_of(model), model.calls


@on("4", "kernels")
def case_own_courses():
    names = ["allreduce", "servers", "partition"] if world().size == 4 else ["allreduce"]
    with mock.patch.object(allreduce, "BUCKET_BYTES", 80):
        return [headstrong(STRATEGIES[name](), world().rank == 0) for name in names]


@pytest.mark.parametrize("name", ["4", "kernels"])
def test_ranks_may_read_and_branch_each_in_its_own_way(job, name):
    expected, _ = headstrong("single", False)
    for outcomes in job(name)["own_courses"]:
        assert outcomes[0][1] == 3
        for weights, _ in outcomes:
            np.testing.assert_allclose(weights, expected, atol=1e-6)


@on("kernels")
def case_overlap():
    def noting(self, listing, found, executable):
        texts.append(executable.describe(False))
        return run(self, listing, found, executable)

    texts, run = [], Programs.run
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), 0.1), F.mse_loss, progress=False)
    batch = np.ones((8, 4), np.float32), np.ones((8, 4), np.float32)
    sp.Device("cpu").synchronize()
    with (
        mock.patch.object(allreduce, "BUCKET_BYTES", 80),
        mock.patch.object(Programs, "run", noting),
    ):
        trainer.fit([batch])
    return texts


def test_a_step_is_one_program_whose_sums_overlap_its_backward_pass(job):
    for (text,) in job("kernels")["overlap"]:
        assert text.index("start") < text.rindex("matmul") < text.index("wait")
        assert "copy" not in text[text.rindex("wait") :]


@on("2")
def case_infinite_gradient():
    """Only rank 1's rows have it, or of a split layer only its features."""

    def attempt(strategy, compile):
        [(inputs, targets)], loss = points(4), lambda o, t: ((o - o.detach() + t) ** 0.5).mean()
        targets = abs(targets)
        targets[3, 1] = 0
        trainer = regression(strategy, loss=loss, compile=compile)
        before = trainer.model.weight.numpy()
        message = refusal(lambda: trainer.fit([(inputs, targets)]))
        return message, np.array_equal(trainer.model.weight.numpy(), before)

    names = ["allreduce", "fp16", "top-k", "partition"]
    return [attempt(STRATEGIES[name](), compile) for name in names for compile in (False, True)]


def test_a_gradient_that_is_not_finite_on_one_rank_stops_all(job):
    for outcomes in job("2")["infinite_gradient"]:
        for message, is_unchanged in outcomes:
            assert "a gradient at step 1 is not finite" in message
            assert is_unchanged


@on("2")
def case_scoring_what_cannot_be_divided():
    batches = [(x, x[:, :2]) for x, _ in points(4, 5)]
    return with_reference(lambda x: regression(x, loss=contrastive).evaluate(batches))


def test_every_rank_scores_all_rows_of_a_loss_that_cannot_be_divided(job):
    (first, alone), (second, _) = job("2")["scoring_what_cannot_be_divided"]
    assert first == second == alone


class Median(Metric):
    """A user's own, which is no sum."""

    def reset(self):
        self.values = []

    def update(self, output, target):
        self.rows = getattr(self, "rows", 0) + len(target)
        self.values += target.flatten().tolist()

    def merge(self, other):
        self.values += other.values

    def compute(self):
        return {"median": np.median(self.values), "seen": len(self.values)}


class TravellingMedian(Median):
    def state_dict(self):
        return {"values": sp.tensor(self.values)}

    def load_state_dict(self, state):
        self.values = state["values"].tolist()


@on("2", "3")
def case_evaluation():
    def run(strategy):
        scores, rows = [], []
        for own in (TravellingMedian(), Median()):
            metrics = [Accuracy(), F1(), Perplexity(), own]
            trainer = trainer_of(Tagger, strategy, metrics=metrics, compile=False)
            scores.append(trainer.evaluate(tagged(2, 2, 1)))
            rows.append(getattr(own, "rows", 0))
        return scores, rows

    return with_reference(run)


@pytest.mark.parametrize("name", ["2", "3"])
def test_evaluation_counts_each_of_five_examples_once(job, name):
    outcomes = job(name)["evaluation"]
    expected = outcomes[0][1][0][0]
    for (scores, _), _ in outcomes:
        for each in scores:
            rounded = {x: pytest.approx(expected[x], rel=1e-6) for x in ("loss", "perplexity")}
            assert each == expected | rounded
    shared, unshared = zip(*(rows for (_, rows), _ in outcomes), strict=True)
    assert sum(shared) == 5
    assert set(unshared) == {5}


@on("2")
def case_batch_norm():
    trainer = trainer_of(lambda: nn.BatchNorm1d(6), AllReduce(shares=[1, 3]), loss=F.mse_loss)
    trainer.fit([(x, x) for x, _ in points(8, 3)])
    return trainer.model.running_mean.numpy()


def test_batch_norm_statistics_are_averaged_and_no_rank_gets_one_row(job):
    (first, _), (last, _) = points(8, 3)
    for mean in job("2")["batch_norm"]:
        np.testing.assert_allclose(mean, 0.09 * first.mean(0) + 0.1 * last.mean(0), atol=1e-6)


@on("2")
def case_dropout():
    def batches():
        for _ in range(3):
            yield sp.ones(2, 64), sp.randn(2, 64)  # from the generator that dropout draws from

    class Noting(nn.Dropout):
        def forward(self, x):
            output = super().forward(x)
            masks.extend([(output != 0).tolist()] * (len(x) == 1))  # a trial has more rows
            return output

    masks = []
    model = lambda: nn.Sequential(nn.Linear(64, 64), Noting())  # noqa: E731
    trainer_of(model, loss=F.mse_loss, compile=False).fit(batches())
    return masks


def test_dropout_differs_between_ranks_while_their_data_draw_alike(job):
    first, second = job("2")["dropout"]
    assert len({json.dumps(mask) for mask in first + second}) == 6


@on("2")
def case_images():
    def run(strategy):
        def noisy(image, rng):
            decoded.append(image)
            return image.rotate(rng.uniform(0, 90))

        class Network(nn.Linear):
            def forward(self, pixels):
                return super().forward(pixels.flatten(1).float() / 255)

        decoded, pixels = [], np.random.default_rng(4).integers(256, size=(9, 1, 4, 4), dtype="u1")
        images = Images.from_array(pixels, np.arange(9) % 2)
        loader = ImageLoader(images, noisy, 4, shuffle=True, workers=1)
        trainer = trainer_of(lambda: Network(16, 2), strategy, compile=False)
        outcome = results(trainer, loader, loader)
        assert len(decoded) == 2 * (9 if strategy else 5)  # the last row stands in on rank 1
        assert next(iter(loader))[0].flatten(1).amax(1).all()  # whole again
        return outcome

    return with_reference(run)


def test_an_image_loader_decodes_only_its_ranks_rows(job):
    assert_as_alone(job("2")["images"])


@on("2")
def case_whole_images():
    class Mixing(ImageLoader):
        def __iter__(self):
            return ((x.flip(0), labels.flip(0)) for x, labels in super().__iter__())

    class Looking(Callback):
        def on_step(self, run, loss):
            darkest.append(next(iter(plain))[0].amin().item())

    class Network(nn.Linear):
        def forward(self, pixels):
            darkest.extend([pixels.amin().item()] * (not mode.rows_apart))  # not in a trial
            return super().forward(pixels.flatten(1).float())

    darkest, images = [], Images.from_array(np.ones((4, 1, 2, 2), "u1"), np.arange(4) % 2)
    plain, mixing = (kind(images, None, 4) for kind in (ImageLoader, Mixing))
    for loader in (plain, mixing):
        trainer_of(lambda: Network(4, 2), callbacks=[Looking()], compile=False).fit(loader)
    return darkest


def test_no_callback_or_subclass_sees_the_rows_that_a_loader_left_black(job):
    assert job("2")["whole_images"] == [[1] * 4] * 2


OPTIONS = {
    "local": {"exchange_every": 3},
    "fp16": {"compression": "fp16"},
    "bf16": {"compression": "bf16"},
    "top-k": {"compression": "top-k", "density": 0.25},
    "local top-k": {"exchange_every": 2, "compression": "top-k", "density": 0.25},
    "linear": {"scaling": "linear", "batch_ratio": 2, "warm_up": 4},
    "sqrt": {"scaling": "sqrt", "batch_ratio": 4},
}
EIGHT_STEPS = [4] * 8


def jobs_of(option):
    return ["kernels"] if option in ("bf16", "top-k") else ["2"]


def modelled(exchange_every=1, compression=None, density=0, scaling=None, batch_ratio=1, warm_up=0):
    """Gradient descent on two ranks, in NumPy. Returns the weights and the epoch's loss."""
    common = regression("single").model.weight.numpy().astype(np.float64)
    weights, residuals, losses = [common, common], np.zeros((2, *common.shape)), []
    half = {"fp16": np.float16, "bf16": sp.bfloat16.numpy}.get(compression)

    def summed(terms):
        owed = sent = residuals + terms
        if half:
            sent = owed.astype(half).astype(np.float64)
        elif compression:
            least = np.sort(abs(owed).reshape(2, -1))[:, -math.ceil(density * common.size)]
            sent = np.where(abs(owed) >= least[:, None, None], owed, 0)
        residuals[...] = owed - sent
        return sent.sum(0).astype(half or np.float64).astype(np.float64)

    for step, (inputs, targets) in enumerate(points(*EIGHT_STEPS)):
        full = batch_ratio if scaling == "linear" else math.sqrt(batch_ratio)
        rate = 0.1 * (np.interp(step, [0, warm_up], [1, full]) if warm_up else full)
        rows = list(zip(np.split(inputs, 2), np.split(targets, 2), weights, strict=True))
        errors = [x @ w.T - y for x, y, w in rows]
        grads = np.array([2 * e.T @ x / e.size for e, (x, _, _) in zip(errors, rows, strict=True)])
        losses.append(np.mean(np.square(errors)))
        if exchange_every == 1:
            weights = [weights[0] - rate * summed(grads / 2)] * 2
            continue
        weights = weights - rate * grads
        if (step + 1) % exchange_every == 0:
            common = common + summed((weights - common) / 2)
            weights = [common, common]
    return np.mean(weights, 0), np.mean(losses)


@on("2", "kernels")
def case_options():
    return {
        name: results(regression(AllReduce(**options), compile=True), points(*EIGHT_STEPS))
        for name, options in OPTIONS.items()
        if os.environ["JOB"] in jobs_of(name)
    }


@pytest.mark.parametrize(("name", "option"), [(job, x) for x in OPTIONS for job in jobs_of(x)])
def test_an_option_follows_its_model_in_numpy(job, name, option):
    expected, loss = modelled(**OPTIONS[option])
    assert abs(expected - modelled()[0]).max() > 1e-5  # or the option could be ignored unseen
    for outcome in job(name)["options"]:
        weights, [[_, _, recorded]] = outcome[option]
        np.testing.assert_allclose(weights["weight"], expected, atol=1e-6)
        assert recorded == pytest.approx(loss, rel=1e-5)


def test_rate_scaling_works_in_one_process_and_on_resuming(tmp_path):
    def trainer(*callbacks):
        return regression(AllReduce(**OPTIONS["linear"]), callbacks=callbacks)

    with pytest.raises(SystemExit):
        trainer(Signal(2, 0)).fit(points(*EIGHT_STEPS), out=tmp_path)
    resumed = trainer()
    weights, _ = results(resumed, points(*EIGHT_STEPS), out=tmp_path, resume=True)
    np.testing.assert_allclose(weights["weight"], modelled(**OPTIONS["linear"])[0], atol=1e-6)
    assert resumed.optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": [1, 2]}, "a positive number for each of the 1 ranks"),
        ({"shares": [0]}, "a positive number for each"),
        ({"exchange_every": 0}, "exchange_every must be a whole number from 1"),
        ({"compression": "zip"}, "compression must be one of none, fp16, bf16, top-k"),
        ({"density": 0.1}, "density needs compression='top-k'"),
        ({"compression": "top-k", "density": 2}, "density must be in"),
        ({"scaling": "sqrt"}, "scaling needs a positive batch_ratio"),
        ({"warm_up": 5}, "batch_ratio and warm_up need a scaling"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        AllReduce(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "ring"}, "there is no strategy 'ring'; there are: single, allreduce"),
        ({"batch_dim": -1}, "batch_dim must be an axis from 0"),
        ({"batch_dim": (0, None)}, "where an input may have None"),
    ],
)
def test_a_bad_argument_of_the_trainer_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        regression(**options)


@pytest.mark.parametrize("fewest", [1, 2])
@pytest.mark.parametrize("shares", [(1, 1), (1, 1, 1), (9, 1), (0.1, 0.2, 0.7), (1,) * 7])
def test_every_row_goes_to_one_replica(shares, fewest):
    division = Division(shares, fewest=fewest)
    for size in range(1, 40):
        pieces = division.pieces(size)
        assert [row for piece in pieces for row in piece] == list(range(size))
        for piece, share in zip(pieces, shares, strict=True):
            assert not piece or len(piece) >= min(fewest, size)
            assert abs(len(piece) - size * share / sum(shares)) <= 2 * fewest - 1


def test_each_part_of_a_batch_may_have_its_own_axis():
    batch = sp.zeros(5, 4), sp.zeros(4), sp.zeros(3, 3), sp.zeros(4, 5)
    portion = Division((3, 1), replica=1).portion(batch, Axes((1, 1, None, 0)))
    assert [x.shape for x in portion.batch] == [(5, 1), (1,), (3, 3), (1, 5)]
