"""Split layers on real ranks, against one process on the same batches."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn, optim
from sampan.cli import main
from sampan.distributed import Partition, world
from sampan.distributed.strategies.partition import PartitionSynchronizer
from sampan.distributed.strategies.split_layers import SplitRows
from sampan.distributed.strategies.split_tensors import held
from sampan.formats import Snapshot
from sampan.nn import functional as F
from sampan.training import Callback
from sampan.zoo.recurrent import AttentionTranslator

pytestmark = pytest.mark.slow

SIZES = 7, 5, 1  # of the batches: none divides evenly, and one leaves ranks without rows


def batches(*shapes, classes=5, target=(), tokens=None):
    rng = np.random.default_rng(1)

    def draw(*shape):
        return rng.standard_normal(shape) if tokens is None else rng.integers(tokens, size=shape)

    return [
        (*(draw(n, *x) for x in shapes), rng.integers(classes, size=(n, *target))) for n in SIZES
    ]


def momentum(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def perceptron(*middle):
    first, last = nn.Linear(6, 7), nn.Linear(9, 5)
    return nn.Sequential(first, nn.Tanh(), *middle, nn.Linear(7, 9, bias=False), nn.Tanh(), last)


class Words(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(11, 5, padding_idx=0, sparse=True)
        self.bag = nn.EmbeddingBag(11, 6, mode="sum")
        self.weigh = nn.Linear(5, 1)  # too narrow to split
        self.conv = nn.Conv1d(5, 7, 2, padding="same")
        self.out = nn.Linear(13, 5)

    def forward(self, tokens):
        rows = self.embed(tokens)
        bags = self.bag(tokens, per_sample_weights=self.weigh(rows)[..., 0])
        return self.out(sp.cat([self.conv(rows.transpose(1, 2)).mean(2), bags], 1).tanh())


class Tied(nn.Module):
    """Uses a split weight through a tied layer, directly, and in a norm."""

    def __init__(self):
        self.embed, self.places = nn.Embedding(5, 6), nn.Embedding(3, 6)
        self.out = nn.Linear(6, 5)
        self.embed.weight = self.out.weight

    def forward(self, tokens):
        hidden = (self.embed(tokens) + self.places.weight).tanh().mean(1)
        return self.out(hidden) / self.out.weight.norm()


class Recurrent(nn.Module):
    def __init__(self):
        self.embed, self.step = nn.Embedding(11, 5, sparse=True), nn.Linear(5, 5)

    def forward(self, tokens):
        def cell(state, token):
            return self.step(state + self.embed(token)).tanh(), None

        return self.step(sp.scan(cell, self.embed(tokens[:, 0]), tokens.T)[0])


class Slopes(nn.Module):
    """Its output depends on a derivative, so training takes a second one."""

    def __init__(self):
        self.inner, self.out = perceptron(), nn.Linear(6, 5)

    def forward(self, x):
        x = x.clone().requires_grad_()
        return self.out(sp.autograd.grad(self.inner(x).sum(), x, create_graph=True)[0])


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 10, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(10, 15, 2, groups=5),
        nn.ConvTranspose2d(15, 10, 2, groups=5),
        nn.ConvTranspose2d(10, 6, 2, stride=2),
        nn.Conv2d(6, 6, 3, stride=3, groups=3),  # stays whole on four ranks
        nn.Flatten(),
        nn.Linear(24, 5),
    )


HYBRID = {
    "inputs": [{"name": "image", "shape": ["batch", 2, 4, 4]}],
    "layers": [
        {"name": "stem", "type": "Conv2d", "out_channels": 5, "kernel_size": 1, "partition_dim": 1},
        {"name": "conv", "type": "Conv2d", "out_channels": 5, "kernel_size": 3, "padding": 1},
        {"name": "sum", "type": "Add", "inputs": ["stem", "conv"]},
        {"name": "pool", "type": "AvgPool2d", "kernel_size": 2},
        {"name": "flat", "type": "Flatten"},
        {"name": "wide", "type": "Linear", "out_features": 9, "partition_dim": 1},
        {"name": "tanh", "type": "Tanh"},
        {"name": "scores", "type": "Linear", "out_features": 5},
    ],
}


def mostly_features():
    layers = [{"name": "a", "type": "Linear", "out_features": 7, "partition_dim": 0}]
    layers += [{"name": f"b{n}", "type": "Linear", "out_features": n} for n in (3, 5)]
    return sp.FeedForwardNet([{"name": "x", "shape": ["batch", 6]}], layers, partition_dim=1)


def translation():
    pairs = batches((4,), (3,), tokens=5, target=(3,))
    return [(source, 1 + source[:, 0] % 4, *rest) for source, *rest in pairs]


def clipping_each(parameters):
    return optim.Adam([{"params": parameters, "clip_norm": 0.05}], lr=0.01, eps=1e-4)


VECTORS, IMAGES, TOKENS = batches((6,)), batches((2, 4, 4)), batches((3,), tokens=11)
# The model, its batches, and what differs from the usual
RUNS = {
    "perceptron": (perceptron, VECTORS, {"accumulation": 2}),
    "named": (perceptron, VECTORS, {"split": ["2"], "max_grad_norm": 0.1}),
    "words": (Words, TOKENS, {"max_grad_norm": 0.1, "optimizer": clipping_each}),
    "tied": (Tied, batches((3,), tokens=5), {"optimizer": lambda x: optim.LAMB(x, 0.01)}),
    "recurrent": (Recurrent, TOKENS, {}),
    "slopes": (Slopes, VECTORS, {}),
    "convolutions": (convolutions, IMAGES, {"optimizer": lambda x: optim.LARS(x, 10.0)}),
    "hybrid": (lambda: sp.FeedForwardNet(**HYBRID), IMAGES, {"max_grad_norm": 0.1}),
    "features": (mostly_features, VECTORS, {}),
    "translator": (
        lambda: AttentionTranslator(5, 5, 4),
        translation(),
        {
            "loss": lambda scores, target: F.cross_entropy(scores.transpose(1, 2), target),
            "dtype": sp.float32,
        },
    ),
}
# For each (ranks, ranks in a group), the runs that are compiled.
COMPILED = {
    (2, 2): ["recurrent", "hybrid"],
    (3, 3): ["convolutions", "slopes", "translator"],
    (4, 4): ["tied", "features"],
    (4, 2): ["perceptron", "named", "words", "hybrid"],
}
# And all that are made, of which the others are eager
MADE = COMPILED | {(3, 3): RUNS, (4, 2): RUNS, (4, 4): ["tied", "features", "convolutions"]}


@pytest.fixture
def job(ranks):
    return ranks


def on(*counts):
    """Limits a case to jobs of so many ranks."""
    return lambda case: lambda: case() if world().size in counts else None


def trainer_of(make, group_size=None, optimizer=momentum, split=(), alone=False, **options):
    sp.manual_seed(0)
    model = make().to(options.pop("dtype", sp.float64))
    strategy = "single" if alone else Partition(group_size=group_size, split_layers=split)
    options = {"compile": False, "progress": False, "strategy": strategy} | options
    return sp.Trainer(model, optimizer(list(model.parameters())), **options)


def outcome(trainer, data, **options):
    records = trainer.fit(data, **options)
    state = trainer.optimizer.state_dict()["state"]
    losses = sp.tensor([x["loss"] for x in records], dtype=next(trainer.model.parameters()).dtype)
    return trainer.model.state_dict(), state, losses


def run(name, **options):
    make, data, own = RUNS[name]
    return outcome(trainer_of(make, **own, **options), data)


def case_runs():
    return {
        (name, size): run(name, group_size=size, compile=name in COMPILED[count, size])
        for (count, size), names in MADE.items()
        if count == world().size
        for name in names
    }


@pytest.mark.parametrize("name", RUNS)
def test_every_partition_ends_as_one_process_does(job, name):
    expected = run(name, alone=True)
    for count, size in (layout for layout, names in MADE.items() if name in names):
        first, *others = job(count)["runs"]
        assert_close(first[name, size], expected)
        for other in others:
            assert_same(other[name, size], first[name, size])


def dropping():
    return perceptron(nn.Dropout(0.5), nn.BatchNorm1d(7))


@on(3)
def case_dropout():
    return outcome(trainer_of(dropping), VECTORS[:2])


def test_a_group_has_one_dropout_mask_and_one_batch_to_normalise(job):
    expected = outcome(trainer_of(dropping, alone=True), VECTORS[:2])
    for found in job(3)["dropout"]:
        assert_close(found, expected, scale=1)


@on(3)
def case_rows_of_a_layer():
    trainer, seen = trainer_of(lambda: sp.FeedForwardNet(**HYBRID)), {}

    def note(module, output):
        names = [name for name, x in trainer.model.named_children() if x is module]
        seen.update(dict.fromkeys(names, output.shape[0]))

    token = nn.module.observer.set(note)
    trainer.fit(IMAGES[:1])
    nn.module.observer.reset(token)
    return seen


def test_a_partition_dim_of_0_splits_the_batch_within_a_group(job):
    for seen, own in zip(job(3)["rows_of_a_layer"], (3, 2, 2), strict=True):
        split_by_rows = dict.fromkeys(["conv", "sum", "pool", "flat", "scores"], own)
        assert seen == {"stem": 7, "wide": 7, "tanh": 7, **split_by_rows}


def test_a_layer_that_works_along_the_batch_keeps_all_rows():
    layers = [
        {"name": "over_features", "type": "Softmax", "dim": -1},
        {"name": "over_examples", "type": "Softmax", "dim": -2},
        {"name": "over_both", "type": "Standardize", "dim": [0, 1]},
    ]
    net = sp.FeedForwardNet([{"name": "x", "shape": ["batch", 3]}], layers)
    assert SplitRows(net, (), world())._layers == {"over_features"}


class Holdings(Callback):
    """Notes what a rank holds at each step, and follows the arrays of the whole weights."""

    def __init__(self):
        self.wholes, self.steps = [], []

    def on_start(self, run):
        self.wholes.append(weakref.ref(run.model[0].weight._storage.array))

    def on_score(self, run, score):
        self.on_start(run)

    def on_step(self, run, loss):
        gc.collect()
        weight = run.model[0].weight
        tensors = weight, run.optimizer.state[weight]["momentum_buffer"]
        alive = sum(whole() is not None for whole in self.wholes)
        self.steps.append(([held(x)._storage.array.shape for x in tensors], alive))


@on(3)
def case_holdings():
    holdings = Holdings()
    trainer = trainer_of(perceptron, callbacks=[holdings], compile=True)
    trainer.fit(VECTORS[:1] * 2, VECTORS[:1], epochs=2)
    model = trainer.model
    is_ordinary = all(type(x) is nn.Parameter and held(x) is x for x in model.parameters())
    is_ordinary &= not any("forward" in vars(x) for x in model.modules())
    alone = model(sp.tensor(VECTORS[0][0])) if world().rank == 0 else None
    return holdings.steps, trainer._steps.update.traces, is_ordinary, alone


def test_a_rank_holds_only_its_share_until_the_end(job):
    trainer = trainer_of(perceptron, alone=True)
    trainer.fit(VECTORS[:1] * 2, epochs=2)
    found = job(3)["holdings"]
    for (steps, traces, is_ordinary, _), rows in zip(found, (3, 2, 2), strict=True):
        assert steps == [([(rows, 6)] * 2, 0)] * 4
        assert traces == 1
        assert is_ordinary
    assert_close(found[0][3], trainer.model(sp.tensor(VECTORS[0][0])))


class Meddler(Callback):
    def on_step(self, run, loss):
        self.seen = {name: x.clone() for name, x in run.model.state_dict().items()}
        with sp.no_grad():
            run.model[0].weight[5] = 0
            run.model[2].weight.div_(run.model[2].weight.norm())
        run.model[4].requires_grad_(run.step != 1)


def meddled(**options):
    meddler = Meddler()
    trainer = trainer_of(perceptron, callbacks=[meddler], **options)
    found = outcome(trainer, VECTORS[:1] * 2, epochs=2)
    return found, meddler.seen


@on(4)
def case_callbacks():
    return meddled(group_size=2, compile=True)


def test_callbacks_read_write_and_freeze_whole_parameters(job):
    expected = meddled(alone=True)
    for found in job(4)["callbacks"]:
        assert_close(found, expected)


class Records(Callback):
    def on_end(self, run):
        self.figures = {k: np.array(x) for k, x in run.records[0].items() if "/" in k}


def statistics(**options):
    records = Records()
    trainer_of(Words, callbacks=[records], **options).fit(TOKENS[:1], statistics_every=1)
    return records.figures


@on(4)
def case_statistics():
    return statistics(group_size=2)


def test_statistics_are_of_whole_weights_and_gradients(job):
    expected = statistics(alone=True)
    assert "gradient/embed.weight/std" in expected
    assert_close(job(4)["statistics"][0], expected, scale=1)


def resumed(out, epochs, **options):
    trainer = trainer_of(Words, optimizer=clipping_each, **options)
    return outcome(trainer, TOKENS, valid=TOKENS[:1], epochs=epochs, out=out, resume=True)


@on(3, 4)
def case_resuming():
    """The first epoch is in one process, and the second is split."""
    if world().rank == 0:
        resumed("resumed", 1, alone=True)
    world().barrier()
    return resumed("resumed", 2, group_size=2 if world().size == 4 else None)


@pytest.mark.parametrize("count", [3, 4])
def test_checkpoints_and_best_weights_are_ordinary(job, tmp_path, count):
    outcomes, alone = job(count), tmp_path / "alone"
    assert_close(outcomes["resuming"][0], resumed(alone, 2, alone=True))
    out = outcomes.folder / "resumed"
    assert_close(*(Snapshot.load(x / "best.safetensors").tensors for x in (out, alone)))
    assert_close(resumed(out, 3, alone=True), resumed(alone, 3, alone=True))


class Signs(optim.SGD):
    def update(self, param, grad, state, settings):
        param.sub_(grad / grad.abs().max())


class Peeker(Callback):
    def on_step(self, run, loss):
        if run.rank == 0:
            run.model[0].weight.numpy()


@on(3)
def case_refusals():
    attempts = {
        "do not make groups of 2": lambda: trainer_of(perceptron, 2),
        "has no layer '7'": lambda: trainer_of(perceptron, split=["7"]),
        "layer '1' has nothing to split": lambda: trainer_of(perceptron, split=["1"]),
        "the model has nothing to split": lambda: trainer_of(lambda: nn.Linear(6, 2)),
        "Signs has an update or step of its own": lambda: trainer_of(perceptron, optimizer=Signs),
        "only some ranks read": lambda: trainer_of(perceptron, callbacks=[Peeker()]),
    }
    messages = dict.fromkeys(attempts, "nothing was raised")
    for expected, make in attempts.items():
        try:
            make().fit(VECTORS[:1])
        except (ValueError, RuntimeError) as error:
            messages[expected] = str(error)
    return messages


def test_what_cannot_be_split_is_refused(job):
    for messages in job(3)["refusals"]:
        for expected, message in messages.items():
            assert expected in message


@on(3)
def case_divergence():
    trainer = trainer_of(perceptron, compile=True)
    with pytest.raises(FloatingPointError, match="step 2"):
        trainer.fit([VECTORS[0], (VECTORS[0][0] * np.nan, VECTORS[0][1])])
    return trainer.model.state_dict()


def test_a_run_that_diverges_leaves_the_last_good_weights_whole(job):
    expected = outcome(trainer_of(perceptron, alone=True), VECTORS[:1])[0]
    for found in job(3)["divergence"]:
        assert_close(found, expected)


PROVIDER = """
from sampan.data import *

@provider({"x": dense_vector(3), "y": integer_value(4)})
def process(settings, filename):
    for n in range(12):
        yield [n % 2, n % 3, n / 12], n % 4
"""
CONFIG = """
provider = "provide.py:process"
data = "train.list"
steps = 2
held_out = 0.4
optimizer = "sgd"
lr = 0.5

[network]
partition_dim = 1
layers = [
    { name = "hidden", type = "Linear", out_features = 5, partition_dim = 0 },
    { name = "scores", type = "Linear", out_features = 4 },
]
"""
LANGUAGE_MODEL = "language-model text.txt --steps 2 --batch-size 4 --set hidden=6 --set dropout=0"


def train_tasks(*settings):
    files = {"provide.py": PROVIDER, "net.toml": CONFIG, "train.list": "text.txt\n"}
    for name, text in (files | {"text.txt": "the cat sat on a mat\n" * 40}).items():
        if world().rank == 0:
            Path(name).write_text(text)
    world().barrier()
    assert main(["train", "net.toml", "--out", "net"]) == 0
    assert main(["train", *LANGUAGE_MODEL.split(), "--out", "text", *settings]) == 0


@on(4)
def case_tasks():
    started, spread = set(), PartitionSynchronizer.spread

    def noted_spread(self):
        started.add((len(self._splits), self._partners.size))
        spread(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PartitionSynchronizer, "spread", noted_spread)
        train_tasks("--set=strategy=partition", "--set=group_size=2", "--set=split_layers=out")
    return started


def test_a_config_and_a_task_save_the_model_of_one_process(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_tasks()
    assert job(4)["tasks"] == [{(2, 4), (2, 2)}] * 4  # a weight and a bias, among 4 and among 2
    for name in ("net", "text"):
        files = (x / name / "model.safetensors" for x in (job(4).folder, tmp_path))
        found, expected = map(Snapshot.load, files)
        assert_close(found.tensors, expected.tensors, tolerance=1e-4)


def test_one_process_splits_nothing():
    assert_same(run("tied", group_size=2), run("tied", alone=True))
