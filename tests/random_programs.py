"""Random Python programs over a few tensors, as source that can be pasted into a test."""

import contextlib
import random
import threading

import numpy as np

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F

MATRICES, VECTORS, WEIGHTS = "abcd", "uvx", ["W", "V"]

PRELUDE = """
W, V = (nn.Parameter(sp.tensor(data(n, n))) for _ in range(2))
bias = nn.Parameter(sp.tensor(data(n)))
a, b, c = (sp.tensor(data(n, n)) for _ in range(3))
u, v, x = (sp.tensor(data(n)) for _ in range(3))
array = data(n, n)
shared = d = sp.from_numpy(array)
loss, norm = (W * a).sum(), nn.BatchNorm1d(n).double()
noisy = lambda g, y: (F.dropout(g + y),) * 2
optimizer = optim.SGD([W, V, bias], lr=0.05, momentum=0.5)
"""
EPILOGUE = (
    "see(a, b, c, d, u, v, x, W, V, bias, W.grad, V.grad, bias.grad, array, norm.running_var)"
)

# M and v stand for any matrix and vector, m and w for one that is assigned, P for a weight, f for a
# float that changes from turn to turn, and i for a position.
RESULTS = [
    "{m} = ({M} @ {P}).tanh()",
    "{m} = F.linear({M}, {P}, bias).sin()",
    "{m} = {M} * {f} - {M}",
    "{m} = ({M} * {P}).sigmoid() + {v}",
    "{m} = F.dropout({M}, 0.3)",
    "{m} = {M}.softmax(1)",
    "{m} = norm({M})",
    "{m} = sp.where({M} > 0.11, {M}, {f})",
    "{m} = sp.rand(n, n, dtype=sp.float64) + {M}.detach()",
    "{m} = sp.stack({M}.unbind(1))",
    "{m} = {M}[sp.randperm(n)]",
    "{m} = {P}[sp.arange(n).flip(0)]",
    "{m} = Scaled.apply({M}, {f})",
    "{m} = sp.scan(lambda h, row: ((h @ {P} + row).tanh(),) * 2, {v}, {M})[1]",
    "{m} = sp.scan(lambda h, row: (F.dropout(h, 0.2) * row, h), {v}, {M}, reverse=True)[1]",
    "{m} = sp.scan(lambda h, row: (h * {f} + row.sum().item(), h.sin()), {v}, {M})[1]",
    "{m} = sp.scan(lambda h, _: sp.scan(noisy, h, {M}), {v}, a)[1][-1]",
    "{w} = sp.scan(lambda h, row: (Scaled.apply(h * row, {f}), h), {v}, {M}[: turn + 1])[0]",
    "{w} = {M}.mean(0) * bias",
    "{w} = {v}.cos() / (turn + 2)",
    "{w} = ({M} @ {v}).tanh()",
    "{w} = {M}.cumsum(0)[-1].sin()",
    "{w} = {v} + {M}[{M} > 0.11].sum()",
    "{w} = {v} + {M}[{v}.detach().argmax()]",
    "loss = ({M} * {P}).mean() + {v}.square().sum()",
    "loss = F.cross_entropy({M} @ {P}, sp.arange(n))",
    "loss = loss + ({v} * bias).sum() * {f}",
]
VIEWS = [
    "{m} = {M}.T",
    "{m} = {P}.T",
    "{m} = {M}.detach()",
    "{m} = {P}.data",
    "{m} = {M}.reshape(-1).view(n, n)",
    "{m} = {M}.contiguous()",
    "{m} = {M}.clone()",
    "{m} = {M}.detach().clone().requires_grad_()",
    "{m} = shared",
    "{w} = {M}[{i}]",
    "{w} = {M}[:, {i}]",
    "{w} = {M}.flatten()[1 : n + 1]",
    "loss = loss.detach() + {P}.sum()",
]
WRITES = [
    "{M}.mul_({f})",
    "{M}.add_({M}.clone(), alpha=0.5).clamp_(-2, 2)",
    "{M}[{i}] = {v}.clone()",
    "{M}[:, {i}] *= {f}",
    "{M}[{M}.detach() > 0.11] = {f}",
    "{M}[sp.tensor([0])] = {f}",
    "{v}.copy_({v}.sin())",
    "{v}.zero_()",
    "{v}.mul_(bias)",
    "{M}.detach().uniform_()",
    "with sp.no_grad(): {P}.mul_({f})",
    "with sp.no_grad(): {M}.sub_({v}.clone())",
    "W.grad is None or W.grad.mul_({f})",
]
GRADIENTS = [
    "loss.backward()",
    "loss.backward(retain_graph=True)",
    "(({M} @ {P}).sum() * {f}).backward()",
    "loss = ({M} * {P}).sin().sum(); see(loss); loss.backward()",
    "loss = ({M} @ {P}).sin().sum(); see(loss); (loss * {f}).backward(); optimizer.step()",
    "see(*sp.autograd.grad(loss, [{P}, {M}], retain_graph=True, allow_unused=True))",
    "{m} = sp.autograd.grad(({M} @ {P}).sin().sum(), {P}, create_graph=True)[0]",
    "optimizer.step()",
    "optimizer.zero_grad()",
    "optimizer.zero_grad(set_to_none=False)",
    "optimizer.param_groups[0]['lr'] = {f} / 10",
    "nn.utils.clip_grad_norm_([W, V, bias], {f})",
]
OTHERS = [
    "see({M})",
    "see({v}, loss)",
    "see({P}.grad)",
    "see({M}.requires_grad, {v}.is_leaf, {M}.is_contiguous())",
    "see(array)",
    "{P}.data = {P}.data * {f}",
    # Autograd cannot see what NumPy writes, so no graph is kept across that.
    "forget(); array[{i}] += {f}",
    "forget(); lent = np.from_dlpack(c.detach()); see(c * 2); lent *= {f}",
]
STATEMENTS = RESULTS + VIEWS + WRITES + GRADIENTS + OTHERS


class Scaled(sp.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.factor, None


def program(seed):
    """The statements of a loop's body."""
    rng = random.Random(seed)

    class Blanks(dict):
        def __missing__(self, key):
            choices = {"M": MATRICES, "m": MATRICES, "v": VECTORS, "w": VECTORS, "P": WEIGHTS}
            choices |= {"f": ["0.75", "(0.5 + turn / 8)"], "i": ["0", "-1", "turn % n"]}
            return rng.choice(choices[key])

    def some(templates, most=3):
        return [rng.choice(templates).format_map(Blanks()) for _ in range(rng.randint(1, most))]

    def statement():
        kind = rng.random()
        if kind < 0.05:
            return f"in_thread({some(STATEMENTS)!r})"
        if kind < 0.10:
            return f"compiled({some(RESULTS + VIEWS + WRITES + GRADIENTS, 4)!r})"
        if kind < 0.13:
            return f"failing({some(WRITES + GRADIENTS[7:8])!r}, is_late={rng.random() < 0.5})"
        if kind < 0.16:
            return f"after_bad_index({some(WRITES)!r})"
        if kind < 0.19:
            return f"eagerly({some(STATEMENTS)!r})"
        return some(STATEMENTS, 1)[0]

    return [statement() for _ in range(rng.randint(3, 14))]


def run(statements, is_eager, sizes=(3, 2, 4), turns=3):
    """All that a program sees, and the kind of each error, at each size and in each turn."""
    seen = []
    with sp.eager(is_eager):
        for n in sizes:
            names = _names(n, seen, is_eager)
            exec(PRELUDE, names)
            for names["turn"] in range(turns):
                names["attempt"](statements)
            exec(EPILOGUE, names)
    return seen


def _names(n, seen, is_eager):
    sp.manual_seed(n)
    rng = np.random.default_rng(n)
    names = {"sp": sp, "np": np, "nn": nn, "optim": optim, "F": F, "Scaled": Scaled, "n": n}
    names["data"] = lambda *shape: rng.uniform(-1, 1, shape)

    def offered(function):
        names[function.__name__] = function
        return function

    @offered
    def see(*values):
        seen.extend([(names["line"], None if x is None else np.array(x)) for x in values])

    @offered
    def attempt(statements):
        for line in statements:
            names["line"] = line
            try:
                exec(line, names)
            except RuntimeError as error:
                seen.append((line, str(error)[:30]))

    @offered
    def forget():
        for name in (*MATRICES, *VECTORS, "loss", "shared"):
            names[name] = names[name].detach()

    @offered
    def in_thread(statements):
        thread = threading.Thread(target=sp.eager(is_eager)(attempt), args=[statements])
        thread.start()
        thread.join()

    offered(sp.eager()(lambda statements: attempt(statements)))
    names["eagerly"] = names["<lambda>"]
    names["compiled"] = sp.compile(attempt)

    def bad_index():
        return names["V"].detach()[sp.randperm(n) + n]

    def quietly(statements):
        for line in statements:
            with contextlib.suppress(RuntimeError):
                exec(line, names)

    @offered
    def failing(statements, is_late):
        """Eager code takes nothing back, so there it is as if the call had not been made."""

        @sp.compile
        def call():
            quietly(statements)
            return bad_index() if is_late else [][0]

        try:
            [][0] if is_eager else call()
        except IndexError:
            see(True)

    @offered
    def after_bad_index(statements):
        """Deferred, the error comes after the writes, which must then not happen."""
        try:
            selected, state = bad_index(), sp.get_rng_state()
            try:
                quietly([x for x in statements if "uniform" not in x])
                selected.tolist()
            finally:
                sp.set_rng_state(state)
        except IndexError:
            see(True)

    return names
