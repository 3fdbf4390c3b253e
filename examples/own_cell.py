"""A recurrent cell of your own, compiled as the built-in ones are.

It learns to add the two marked numbers in a sequence. Always answering 1 gives a loss of 0.167.
"""

import argparse

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
args = parser.parse_args()

TIME, BATCH, HIDDEN = 30, 64, 32
sp.manual_seed(0)


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_input = nn.Linear(2, 2 * HIDDEN)
        self.from_state = nn.Linear(HIDDEN, 2 * HIDDEN)
        self.norm = nn.LayerNorm(2 * HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)

    def cell(self, state, x):
        """One gate chooses between the old state and a new one."""
        gate, new = self.norm(self.from_input(x) + self.from_state(state)).chunk(2, dim=1)
        return state.lerp(new.tanh(), gate.sigmoid()), None  # the next state, and no output

    def forward(self, xs):  # (time, batch, 2)
        last, _ = sp.scan(self.cell, sp.zeros(xs.shape[1], HIDDEN), xs)
        return self.out(last).squeeze(1)


def examples():
    values = sp.rand(TIME, BATCH)
    marks = (sp.rand(TIME, BATCH).argsort(0) < 2).float()
    return sp.stack([values, marks], dim=2), (values * marks).sum(0)


model = Adder()
optimizer = optim.Adam(model.parameters(), lr=5e-3)


def step():
    xs, sums = examples()  # each call draws new ones
    optimizer.zero_grad()
    loss = F.mse_loss(model(xs), sums)
    loss.backward()
    optimizer.step()
    return loss


for number in range(1, args.steps + 1):
    loss = step()
    if number % 250 == 0 or number in (1, args.steps):
        print(f"step {number}: loss {loss:.4f}")
