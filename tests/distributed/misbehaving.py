"""A small training job, in which one rank does something wrong at its fifth batch.

As a script it takes the rank and the deed. A config uses `examples` as its provider.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import sampan as sp
from sampan import nn, optim
from sampan.data import dense_vector, integer_value, provider
from sampan.distributed import world


def raise_an_error():
    raise RuntimeError("the disk is on fire")


def loop_for_ever():
    while True:
        os.sched_yield()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def batches(rank, deed):
    rng = np.random.default_rng(0)
    for number in range(8):
        if number == 4 and world().rank == rank:
            deed()
        yield rng.random((6, 4), np.float32), rng.integers(0, 2, 6)


@provider(input_types={"x": dense_vector(4), "label": integer_value(2)})
def examples(settings, filename):
    """The last rank dies in its fourth reading of the file, once, if the file "doomed" exists."""
    passes.append(filename)
    if len(passes) == 4 and world().rank == world().size - 1 and Path("doomed").exists():
        Path("doomed").unlink()
        die()
    for x in np.random.default_rng(0).normal(size=(24, 4)):
        yield {"x": x, "label": int(x[0] > x[1])}


passes = []

if __name__ == "__main__":
    model = nn.Linear(4, 2)
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), lr=0.1), compile=False)
    trainer.fit(batches(int(sys.argv[1]), globals()[sys.argv[2]]))
