"""Once a function has seen an axis change, further sizes cost no trace and give right results."""

import copy

import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F

LENGTHS = [9, 1, 2, 16, 3, 17, 4, 6, 8, 10, 11, 12, 13, 14, 15, 18, 19, 20, 21, 33]
BATCHES = [5, 1, 2, 9, 3] * 4


class GatedCell(nn.Module):
    """A recurrence as a user would write it."""

    def __init__(self, inputs, width, batch_first=False):
        self.gates = nn.Linear(inputs + width, 2 * width)
        self.norm = nn.LayerNorm(width)
        self.width, self.batch_first = width, batch_first

    def forward(self, x, lengths=None):
        def cell(h, x):
            gate, new = self.gates(sp.cat([x, h], dim=1)).chunk(2, dim=1)
            h = h + gate.sigmoid() * (self.norm(new).tanh() - h)
            return h, h

        x = x.transpose(0, 1) if self.batch_first else x
        state, ys = sp.scan(cell, sp.zeros(x.shape[1], self.width), x, lengths)
        return ys.transpose(0, 1) if self.batch_first else ys, state


def step_of(model):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    embed, recurrent, out = model

    def step(tokens, lengths):
        optimizer.zero_grad()
        logits = out(recurrent(embed(tokens), lengths=lengths)[0])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize(
    ("kind", "is_ragged"), [(nn.LSTM, True), (nn.GRU, False), (GatedCell, False), (GatedCell, True)]
)
@pytest.mark.parametrize("first_lengths", [(5, 7), (5, 1)], ids=str)
def test_twenty_more_lengths_cause_no_trace(kind, is_ragged, first_lengths):
    model = nn.ModuleList(
        [nn.Embedding(11, 6), kind(6, 8, batch_first=is_ragged), nn.Linear(8, 11)]
    )
    twin = copy.deepcopy(model)
    step, eager_step = sp.compile(step_of(model)), step_of(twin)
    for length, rows in zip([*first_lengths, *LENGTHS], [4, 3, *BATCHES], strict=True):
        tokens = sp.randint(11, (rows, length) if is_ragged else (length, 4))
        lengths = sp.randint(length + 1, (rows,)) if is_ragged else None
        assert_close(step(tokens, lengths), eager_step(tokens, lengths))
    assert_close(model.state_dict(), twin.state_dict())
    assert step.traces == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:] - x[:-1],
        lambda x: x[-1] + x[::2].sum(0) + x[x.shape[0] // 2],
        lambda x: x.reshape(-1, 2).mean(0) + x.var(),
        lambda x: sp.cat([x, x.flip(0)]).softmax(0),
        lambda x: x * sp.arange(x.shape[0])[:, None] / x.shape[0],
        lambda x: (x @ x.T).masked_fill(sp.eye(x.shape[0]) > 0, 0).argmax(1),
        lambda x: (x.shape[0] * 2 + 1, x.numel()),
    ],
    ids=["shift", "select", "reshape", "cat", "arange", "square", "returned sizes"],
)
@pytest.mark.parametrize("static", [False, True])
def test_arithmetic_on_sizes_stays_symbolic(function, static):
    compiled = sp.compile(lambda x: (function(x), x.exp()), static=static)
    for rows in (5, 6, 2, 3, 17, 40):
        x = sp.randn(rows, 4)
        assert_close(compiled(x)[0], function(x))
    assert compiled.traces == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(x),
        lambda x: x * x.shape[0] ** -0.5,
        lambda x: x + 1 if x.shape[0] > 3 else x,
        lambda x: sum(x[n] for n in range(x.shape[0])),
        lambda x: x[:3],
        lambda x: x.squeeze(),
        lambda x: sp.tensor(x.shape),
    ],
    ids=["len", "float", "branch", "loop", "clipped slice", "squeeze", "shape as data"],
)
@pytest.mark.parametrize("static", [False, True])
def test_a_size_that_python_reads_is_guarded(function, static):
    compiled = sp.compile(function, static=static)
    for rows in (5, 4, 2, 1, 4):
        x = sp.randn(rows)
        assert_close(compiled(x), function(x))


def test_axes_that_changed_together_may_part():
    compiled = sp.compile(lambda x, y: x + y)
    for left, right in [(2, 2), (3, 3), (3, 1), (1, 4), (5, 5), (1, 1), (0, 1)]:
        x, y = sp.randn(left), sp.randn(right)
        assert_close(compiled(x, y), x + y)
    with pytest.raises(ValueError, match=r"add: shapes \(3,\) and \(4,\)"):
        compiled(sp.ones(3), sp.ones(4))


def test_an_index_is_checked_against_the_size_of_each_call():
    lookup = sp.compile(lambda table, index: table[index])
    assert [lookup(sp.arange(size), sp.tensor(3)).item() for size in (8, 9, 4)] == [3, 3, 3]
    with pytest.raises(IndexError, match="index 3 is out of range for size 3"):
        lookup(sp.arange(3), sp.tensor(3))
    with pytest.raises(IndexError, match="out of range for size 0"):
        lookup(sp.arange(0), sp.tensor(3))
