"""Small models and data for the tests of training, and of the processes that those start."""

import json

import sampan as sp
from sampan import nn, optim
from sampan.metrics import Accuracy
from sampan.nn import functional as F
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.training import Callback


class Shift(nn.Module):
    def __init__(self):
        self.shift = nn.Parameter(sp.zeros(()))

    def forward(self, x):
        return x + self.shift


def difference(output, target):
    return (output - target).mean()


def batch(*losses):
    """A batch whose items have these losses under a `Shift` of zero."""
    return sp.tensor(losses, dtype=sp.float32), sp.zeros(len(losses))


def shifting_trainer(lr=0.0, **options):
    model = Shift()
    options = {"compile": False, **options}
    return sp.Trainer(model, optim.SGD(model.parameters(), lr=lr), difference, **options)


class Scores:
    """Validation batches whose loss, under a `Shift` of zero, is each of these in turn."""

    def __init__(self, *losses):
        self.losses = list(losses)

    def __iter__(self):
        yield batch(self.losses.pop(0))


class At(Callback):
    """Calls `action(run)` after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, loss):
        if run.step == self.step:
            self.action(run)


class Crash(Exception):
    pass


def crash(run):
    raise Crash


class Stateful(nn.Module):
    """Has all that a resumed run could forget: dropout, a buffer and a carried state."""

    def __init__(self):
        self.hidden = nn.Linear(4, 8)
        self.out = nn.Linear(8, 3)
        self.register_buffer("average", sp.zeros(8))

    def forward(self, x, state):
        hidden = self.hidden(x) - self.average + (0 if state is None else state[0])
        if self.training:
            self.average.mul_(0.9).add_(0.1 * hidden.detach().mean(0))
        return self.out(F.dropout(hidden.tanh(), 0.25, self.training)), (hidden.mean(0).tanh(),)


class Shuffled:
    """Eight batches an epoch, of which the last is short, in an order from `permutation`."""

    def __init__(self, permutation=lambda n: sp.rand(n).argsort()):
        self.x, self.y = sp.randn(38, 4), sp.randint(3, (38,))
        self.permutation = permutation

    def __iter__(self):
        for rows in sp.tensor(self.permutation(38)).split(5):
            yield self.x[rows], self.y[rows]


def fit_stateful(out, data=Shuffled, *, steps=20, trainer=None, **options):
    """The same run every time. Returns the model's final state."""
    sp.manual_seed(0)
    model, batches, valid = Stateful(), data(), [(sp.randn(5, 4), sp.randint(3, (5,)))]
    optimizer = optim.Adam(model.parameters())
    parts = {"scheduler": OneCycleLR(optimizer, 0.05, steps), "metrics": [Accuracy()]}
    parts |= {"max_grad_norm": 1.0, "stateful": True, "compile": False, **(trainer or {})}
    sp.Trainer(model, optimizer, **parts).fit(batches, valid, steps=steps, out=out, **options)
    return model.state_dict()


def records_in(out):
    """The lines of metrics.jsonl, without their times."""
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert all(record.pop("seconds") >= 0 for record in records)
    return records


def saved_steps(out):
    return sorted(int(path.stem[5:]) for path in (out / "checkpoints").glob("*.safetensors"))
