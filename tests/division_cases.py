"""Losses and layouts that ranks and accumulation must divide, with the update of whole batches."""

import functools
from typing import Any, NamedTuple

import numpy as np

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F

ROWS = 8
CLASS_WEIGHTS = [1.0, 5.0, 0.25, 2.0]


class Case(NamedTuple):
    loss: Any  # of the model, the output and the target
    batch: Any  # of a generator, and whether the batch is the first, in which nothing is masked
    model: Any = functools.partial(nn.Linear, 4, 4)
    dims: tuple = (0, 0)  # where the rows really are. The Trainer is not told


def normal(random, *shape):
    return sp.tensor(random.standard_normal(shape, np.float32))


def vectors(random, is_first):
    return normal(random, ROWS, 4), normal(random, ROWS, 4)


def classes(random, is_first):
    labels = [1, 2, 3, 1, 2, 3, 3, 1] if is_first else [0, 0, 0, 0, 1, 0, 2, 3]
    return normal(random, ROWS, 4), sp.tensor(labels)


def weighted(random, is_first):
    x, y = vectors(random, is_first)
    return x, {"y": y, "w": sp.tensor([1.0] * ROWS if is_first else [0, 0, 0, 0, 1, 0, 3, 0.5])}


def sequences(random, is_first):
    return normal(random, ROWS, ROWS, 4), normal(random, ROWS, ROWS, 4)


def time_first_classes(random, is_first):
    return normal(random, ROWS, ROWS, 4), classes(random, is_first)[1]


def squares(output, target):
    return (output - target["y"]).square().sum(1)


def masked_in_place(model, output, target):
    weights = target["w"].clone()
    weights /= weights.mean()
    loss = (squares(output, target) * weights).sum()
    loss /= len(output)
    loss += model.weight.square().sum()
    return loss


def dice(model, output, target):
    p, truth = output.sigmoid(), (target > 0).float()
    return 1 - (2 * (p * truth).sum(0) / (p.sum(0) + truth.sum(0) + 1)).mean()


class Cell(nn.Linear):
    """Time comes first, and nothing says so."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        def step(hidden, x):
            return (F.linear(x + hidden, self.weight, self.bias).tanh(),) * 2

        return sp.scan(step, sp.zeros(x.shape[1], 4), x)[1]


class SilentCell(nn.Sequential):
    """Its first outputs are all zero, and so hide that it is recurrent."""

    def __init__(self):
        super().__init__(Cell(), nn.Linear(4, 4, bias=False))
        nn.init.zeros_(self[1].weight)


class Auxiliary(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        output = super().forward(x)
        self.activity = output.abs().sum()
        return output, output[:, 0].square().mean()


class OwnLoss(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels, ignore_index=0)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.log_scale = nn.Parameter(sp.tensor(0.3))


class Square(sp.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def ignoring(output, target):
    return F.cross_entropy(output, target, ignore_index=0)


def logged(model, output, target):
    count = target["w"].sum()
    first = (squares(output, target) * target["w"]).sum() / count
    model.log = [first.item()]
    loss = first + 0.1 * output.abs().sum() / count
    model.log.append(loss.detach().numpy())
    return loss


def around_a_function(model, output, target):
    return F.l1_loss(output, target) + Square.apply(output - target).mean() + output.mean()


CASES = {
    "logged": Case(logged, weighted),
    "around a function": Case(around_a_function, vectors),
    "sum": Case(lambda m, o, t: (o - t).square().sum() / 10, vectors),
    "by len": Case(lambda m, o, t: (o - t).square().sum() / len(t), vectors),
    "by reciprocal": Case(lambda m, o, t: 0.5 / len(t) * (o - t).square().sum(), vectors),
    "ignore_index": Case(lambda m, o, t: ignoring(o, t), classes),
    "class weights": Case(lambda m, o, t: F.cross_entropy(o, t, sp.tensor(CLASS_WEIGHTS)), classes),
    "row weights": Case(lambda m, o, t: (squares(o, t) * t["w"]).sum() / t["w"].sum(), weighted),
    "normalised": Case(lambda m, o, t: squares(o, t) @ (t["w"] / t["w"].sum()), weighted),
    "own function": Case(lambda m, o, t: Square.apply(o - t).mean(), vectors),
    "in place": Case(masked_in_place, weighted),
    "two counts": Case(lambda m, o, t: ignoring(o, t) + 0.3 * o.square().mean() + 2, classes),
    "penalty": Case(lambda m, o, t: (o - t).abs().sum() / 9 + m.weight.norm(), vectors),
    "learnt scale": Case(
        lambda m, o, t: ignoring(o, t) * (-m.log_scale).exp() + m.log_scale, classes, Scaled
    ),
    "root": Case(lambda m, o, t: F.mse_loss(o, t).sqrt(), vectors),
    "dice": Case(dice, vectors),
    "row by row": Case(lambda m, o, t: sum(map(F.mse_loss, o, t)) / len(t), vectors),
    "auxiliary": Case(
        lambda m, o, t: ignoring(o[0], t) + o[1] + m.activity / 9, classes, Auxiliary
    ),
    "own loss": Case(
        lambda m, o, t: o, lambda *x: (*classes(*x), sp.zeros(ROWS)), OwnLoss, (0, 0, 0)
    ),
    "time first": Case(lambda m, o, t: (o - t).square().sum(0).mean(), sequences, Cell, (1, 1)),
    "hidden time": Case(lambda m, o, t: F.mse_loss(o, t), sequences, SilentCell, (1, 1)),
    "scan in the loss": Case(
        lambda m, o, t: sp.scan(lambda h, x: (h.tanh() + x,) * 2, o[0] * 0, o * t)[0].mean(),
        sequences,
        dims=(1, 1),
    ),
    "two axes": Case(lambda m, o, t: ignoring(o[-1], t), time_first_classes, Cell, (1, 0)),
    "selection": Case(lambda m, o, t: F.mse_loss(o[t["w"] > 0], t["y"][t["w"] > 0]), weighted),
    "item": Case(
        lambda m, o, t: (squares(o, t) * t["w"]).sum() / t["w"].sum().item(),
        lambda random, is_first: weighted(random, True),
    ),
}


def built(case):
    sp.manual_seed(0)
    model, random = case.model(), np.random.default_rng(0)
    batches = [case.batch(random, is_first) for is_first in (True, False, False)]
    return model, optim.SGD(model.parameters(), 0.1), functools.partial(case.loss, model), batches


def weights_of(model):
    return np.concatenate([x.detach().numpy().ravel() for x in model.parameters()])


def written_out(case):
    """The weights after a plain loop, and then the loss of the last batch."""
    model, optimizer, loss, batches = built(case)
    for *inputs, target in batches:
        optimizer.zero_grad()
        loss(model(*inputs), target).backward()
        optimizer.step()
    return weights_of(model), loss(model(*inputs), target).item()


def parts_of(batch, dims, sizes):
    def cut(part, dim, start, length):
        if isinstance(part, dict):
            return {name: cut(x, dim, start, length) for name, x in part.items()}
        return part.narrow(dim, start, length)

    bounds = zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False)
    return [tuple(cut(*x, *rows) for x in zip(batch, dims, strict=True)) for rows in bounds]


def trained(case, sizes=(ROWS,), **options):
    """The same from a Trainer that gets each batch in parts of `sizes`."""
    model, optimizer, loss, batches = built(case)
    parts = [parts_of(batch, case.dims, sizes) for batch in batches]
    trainer = sp.Trainer(model, optimizer, loss, accumulation=len(sizes), progress=False, **options)
    trainer.fit([part for each in parts for part in each])
    return weights_of(model), trainer.evaluate(parts[-1][::-1])["loss"]


def assert_as_written_out(outcome, case):
    weights, loss = written_out(case)
    np.testing.assert_allclose(outcome[0], weights, atol=2e-6)
    np.testing.assert_allclose(outcome[1], loss, rtol=1e-5)


def contrastive(output, target):
    return F.cross_entropy(output @ target.T, sp.arange(len(output)))


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))
