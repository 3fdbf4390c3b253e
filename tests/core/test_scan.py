"""`scan` against a plain Python loop, in values and gradients."""

import functools

import numpy as np
import pytest
from helpers import assert_close, assert_same, examples, weighted_total

import sampan as sp
from sampan import nn
from sampan.core.trees import flatten, map_tensors
from sampan.nn import functional as F

STEPS, ROWS, WIDTH = 5, 3, 19


def loop(cell, state, xs, reverse=False):
    """What `scan` means, for outputs that are one tensor or None."""
    times = range(len(flatten(xs)[0][0]))
    ys = {}
    for time in reversed(times) if reverse else times:
        state, ys[time] = cell(state, map_tensors(lambda x, time=time: x[time], xs))
    return state, None if ys[0] is None else sp.stack([ys[time] for time in times])


def leaves(dtype=sp.float32):
    """A first state, a sequence and a weight."""
    shapes = [(ROWS, WIDTH), (STEPS, ROWS, WIDTH), (WIDTH, WIDTH)]
    return [(sp.randn(shape, dtype=dtype) * 0.4).requires_grad_() for shape in shapes]


def with_gradients(function):
    def differentiated(*inputs):
        outputs = function(*inputs)
        grads = sp.autograd.grad(weighted_total(flatten(outputs)[0]), inputs)
        return outputs, grads, sp.get_rng_state()

    return differentiated


def elman(scan, h, xs, w):
    return scan(lambda h, x: ((h @ w + x).tanh(),) * 2, h, xs)


def captured_computed_tensors(scan, h, xs, w):
    normalized, gain = w / w.norm(dim=0), xs.mean(0).sigmoid()
    return scan(lambda h, x: ((h @ normalized).tanh() * gain + x * (w[0] * 2).sin(), h), h, xs)


def dropout_in_the_cell(scan, h, xs, w):
    def cell(h, x):
        h = (F.dropout(h, 0.3) @ w + F.dropout(x, 0.5)).tanh()
        return h, h + sp.rand(WIDTH)

    state, ys = scan(cell, F.dropout(h), xs)
    return state, F.dropout(ys)


def swapped_states(scan, h, xs, w):
    return scan(lambda s, x: ((s[1], s[0], (s[2] @ w + s[0]).tanh()), s[1] * x), (h, -h, h), xs)


def passed_through(scan, h, xs, w):
    return scan(lambda s, x: ([s[0], x, w[0]], s[1] * s[2] + s[0]), [h, h * 2, w[1]], xs)


def constant_outputs(scan, h, xs, w):
    return scan(lambda h, x: (x, w), h, xs), scan(lambda h, x: (h, x), h, xs)


def dict_state_with_a_counter(scan, h, xs, w):
    def cell(state, x):
        count = state["count"] + 1
        h = (state["h"] @ w + x["a"] * x["b"] / count).tanh()
        return {"nothing": None, "count": count, "h": h}, h.argmax(1)

    first = {"h": h, "count": sp.tensor(0), "nothing": None}  # the cell's keys are in another order
    last, ys = scan(cell, first, {"a": xs, "b": xs[:, :1]})
    return [last[key] for key in first], ys


def no_state(scan, h, xs, w):
    return scan(lambda _, x: (None, x @ w + h), None, xs)


def no_output(scan, h, xs, w):
    return scan(lambda h, x: ((h @ w).tanh() + x, None), h, xs)


def scalars(scan, h, xs, w):
    return scan(lambda total, x: (total * w[0, 0] + x,) * 2, h.sum(), xs[:, 0, 0])


def attention(scan, h, xs, w):
    memory = xs.transpose(0, 1) @ w  # (rows, steps, width)

    def cell(h, x):
        weights = (memory @ h.unsqueeze(2)).softmax(1)
        return ((weights * memory).sum(1) + x).tanh(), weights

    return scan(cell, h, xs)


def embedding_in_the_cell(scan, h, xs, w):
    def cell(h, inputs):
        token, x = inputs
        h = (h * x + F.embedding(token, w) + w[h.argmax(1)]).tanh()
        return h, h

    return scan(cell, h, (sp.arange(STEPS * ROWS).reshape(STEPS, ROWS) % 4, xs))


def rows_that_mix(scan, h, xs, w):
    return scan(lambda h, x: (((h - h.mean(0)) @ w + x.flip(0)).tanh(), h.T @ x), h, xs)


def writes_within_the_cell(scan, h, xs, w):
    def cell(h, x):
        new = h @ w
        new[:, :4] = x[:, 4:8]
        new *= x
        return new, new[0]

    return scan(cell, h, xs)


def nested(scan, h, xs, w):
    def outer(h, x):
        def inner(row, x_row):
            row = (row @ w + F.dropout(x_row, 0.2) * h[0]).tanh()
            return row, row

        last, rows = scan(inner, h[-1], x)
        return rows * 0.5 + h * last, rows

    return scan(outer, h, xs)


def second_derivative(scan, h, xs, w):
    total = weighted_total(elman(scan, h, xs, w))
    return sp.autograd.grad(total, [h, xs, w], create_graph=True)


RECURRENCES = [
    *(captured_computed_tensors, swapped_states, passed_through, constant_outputs, no_state),
    *(dict_state_with_a_counter, no_output, scalars, attention, embedding_in_the_cell),
    *(rows_that_mix, writes_within_the_cell, second_derivative),
]


@pytest.mark.parametrize(
    ("recurrence", "reverse"),
    [(recurrence, False) for recurrence in RECURRENCES]
    + [(each, way) for each in (elman, dropout_in_the_cell, nested) for way in (False, True)],
)
@pytest.mark.sampled(0.1, eager=False)
def test_matches_a_python_loop(recurrence, reverse, mode, device):
    originals = leaves()

    def run(scan, compile, device):
        inputs = [x.detach().to(device).requires_grad_() for x in originals]
        function = functools.partial(recurrence, functools.partial(scan, reverse=reverse))
        sp.manual_seed(1)
        return compile(with_gradients(function))(*inputs)

    assert_close(run(sp.scan, mode, device), run(loop, lambda function: function, "cpu"))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("padding", [np.nan, np.inf, 0.0])
def test_rows_with_lengths_match_separate_runs_whatever_the_padding(padding, reverse, mode):
    lengths = [2, 5, 1]
    h, xs, w = leaves(sp.float64)
    xs.data.copy_(xs.abs() + 0.1)
    for row, length in enumerate(lengths):
        xs.data[length:, row] = padding

    def cell_of(w):
        return lambda h, x: ((h @ w + x.log() @ w.T).tanh(),) * 2

    def separately(h, xs, w):
        finals, ys = [], sp.zeros_like(xs)
        for row, length in enumerate(lengths):
            final, ys[:length, row] = loop(cell_of(w), h[row], xs[:length, row], reverse)
            finals.append(final)
        return sp.stack(finals), ys

    def together(h, xs, w):
        return sp.scan(cell_of(w), h, xs, lengths, reverse)

    assert_close(mode(with_gradients(together))(h, xs, w), with_gradients(separately)(h, xs, w))


# Cells of two states and a weight. The roots have infinite slopes at the step where x is zero.
ABSENT = {
    "the last state is unused": lambda a, b, x, w: (((a * x * w).sqrt() + 1, b), a + x),
    "one state feeds the other": lambda a, b, x, w: ((b + x, (b * x * w).sqrt() + 1), None),
    "states take turns": lambda a, b, x, w: ((b * w, a + x), None),
    "only the last step counts": lambda a, b, x, w: (((x + 1) * w, b), None),
    "the weight skips a step": lambda a, b, x, w: ((a * w, b), a * x),
    "a product meets infinity": lambda a, b, x, w: (((a / x) @ w.expand(2, 2), b), a + x),
}


@pytest.mark.on_numpy
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ABSENT)
def test_a_gradient_that_a_loop_lacks_is_absent(name, reverse):
    def gradients(scan, *inputs):
        a, b, xs, w = inputs
        (last, _), ys = scan(lambda s, x: ABSENT[name](*s, x, w), (a, b), xs, reverse=reverse)
        return sp.autograd.grad((last if ys is None else ys).sum(), inputs, allow_unused=True)

    compiled = sp.compile(functools.partial(gradients, sp.scan))
    for steps in (5, 6, 2, 1, 7):
        a, b, xs, w = (sp.rand(*shape, 2) + 0.5 for shape in [(), (), (steps,), ()])
        xs[0 if reverse else -1] = 0
        inputs = [x.requires_grad_() for x in (a, b, xs, w)]
        expected = gradients(loop, *inputs)
        assert all(x is None or x.isfinite().all() for x in expected)
        assert_close(compiled(*inputs), expected)


@pytest.mark.on_numpy
@pytest.mark.parametrize("seed", range(examples(20)))
def test_random_cells_have_a_loops_gradients(seed):
    """Three states, which read each other at random, and of whose ends only some are used."""
    rng = np.random.default_rng(seed)
    forms = [lambda p, q: p, lambda p, q: p + q, lambda p, q: p * q, lambda p, q: (p * q).sqrt()]
    lines = [(forms[rng.integers(4)], rng.integers(5, size=2)) for _ in range(4)]
    used, reverse = rng.permutation(4)[: rng.integers(1, 3)], bool(rng.integers(2))

    def gradients(scan, *inputs):
        def cell(state, x):
            values = [*state, x, inputs[-1]]
            *state, y = (form(values[p], values[q]) for form, (p, q) in lines)
            return state, y

        last, ys = scan(cell, list(inputs[:3]), inputs[3], reverse=reverse)
        total = sum([*last, ys][n].sum() for n in used)
        return sp.autograd.grad(total, inputs, allow_unused=True)

    compiled = sp.compile(functools.partial(gradients, sp.scan))
    for steps in (4, 5, 1, 2):
        inputs = [sp.rand(*shape, 4).double() + 0.5 for shape in [(), (), (), (steps,), ()]]
        inputs[3][0, 0] = inputs[3][-1, 1] = inputs[0][2] = 0
        inputs = [x.requires_grad_() for x in inputs]
        assert_close(compiled(*inputs), gradients(loop, *inputs))


def test_no_steps_give_the_weights_no_gradient(mode):
    h, xs, w = leaves()

    @mode
    def gradients(xs):
        return sp.autograd.grad(elman(sp.scan, h, xs, w)[0].sum(), [h, w], allow_unused=True)

    assert [gradients(xs.detach()[:steps])[1] is None for steps in (3, 2, 0, 1)] == [0, 0, 1, 0]


@pytest.mark.parametrize("lengths", [None, [0, 0, 0]])
def test_zero_steps_return_the_state_and_draw_nothing(lengths, mode):
    h, xs, w = leaves()
    before = sp.get_rng_state()

    @mode
    def function(h, xs):
        state, ys = sp.scan(lambda h, x: (F.dropout(h @ w + x), h[:, :2]), h, xs, lengths)
        return state, ys, sp.autograd.grad(state.sum(), h)

    expected = [h, sp.zeros(0, ROWS, 2), sp.ones_like(h)]
    assert_same([function(h, xs.detach()[:0]), sp.get_rng_state()], [expected, before])


def test_each_step_draws_its_own_numbers(mode):
    _, draws = mode(lambda xs: sp.scan(lambda _, x: (None, sp.rand(4)), None, xs))(sp.zeros(6))
    assert len(set(draws.flatten().tolist())) == 24


def test_results_do_not_alias_what_went_in(mode):
    h, xs = sp.ones(2), sp.ones(3, 2)

    @mode
    def function():
        for result in sp.scan(lambda h, x: (h, x), h, xs):
            result.zero_()

    function()
    assert_same([h, xs], [sp.ones(2), sp.ones(3, 2)])


@pytest.mark.parametrize(
    "write",
    [
        lambda model, h, x: model.weight.data.add_(1),
        lambda model, h, x: h.add_(1),
        lambda model, h, x: x[0].zero_(),
        lambda model, h, x: setattr(model, "last", h),
        lambda model, h, x: model.eval(),
        lambda model, h, x: model.zero_grad(),
        lambda model, h, x: model(x).sum().backward(),
    ],
    ids=["parameter", "state", "input", "attribute", "mode", "gradient", "backward"],
)
def test_writing_state_in_a_cell_raises(write, mode):
    model = nn.Linear(2, 2)

    def cell(h, x):
        write(model, h, x)
        return h, x

    with pytest.raises(RuntimeError, match="a scan's cell cannot"):
        mode(lambda: sp.scan(cell, sp.ones(2), sp.ones(3, 2)))()


def test_a_cell_may_build_a_module_of_its_own(mode):
    scan = mode(lambda xs: sp.scan(lambda _, x: (None, nn.Dropout().eval()(x)), None, xs)[1])
    assert scan(sp.ones(2)).tolist() == [1, 1]


def test_a_tensor_cannot_escape_a_traced_cell():
    @sp.compile(static=True)
    def function(xs):
        seen = []
        sp.scan(lambda _, x: (None, seen.append(x * 2)), None, xs)
        return seen

    with pytest.raises(sp.TraceError, match="made while tracing"):
        function(sp.ones(3))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cell": lambda h, x: h}, TypeError, "must return a pair"),
        ({"cell": lambda h, x: ((h, h), x)}, TypeError, "the structure of the one it was given"),
        ({"cell": lambda h, x: (h[0], x)}, ValueError, r"float32 \(2, 4\) into float32 \(4,\)"),
        ({"cell": lambda h, x: (h.double(), x)}, ValueError, r"\(2, 4\) into float64 \(2, 4\)"),
        ({"xs": None}, ValueError, "at least one tensor"),
        ({"xs": (sp.ones(3, 2), sp.ones(4, 2))}, ValueError, r"\(3, 2\) and \(4, 2\)"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths of shape \(3,\).* \(3, 2, 4\)"),
        ({"lengths": [1, 4]}, IndexError, "scan: length 4 is out of range"),
        ({"lengths": [-1, 2]}, IndexError, "scan: length -1 is out of range"),
        ({"lengths": [1.0, 2.0]}, TypeError, "must be an integer"),
        ({"lengths": [1, 2], "cell": lambda h, x: (h, x.T)}, ValueError, "the batch of 2 rows"),
    ],
)
def test_mistakes_are_named(changes, error, message, mode):
    arguments = {"cell": lambda h, x: (h, x), "state": sp.ones(2, 4), "xs": sp.ones(3, 2, 4)}
    with pytest.raises(error, match=message):
        mode(lambda: sp.scan(**arguments | changes))()
