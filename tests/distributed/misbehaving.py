"""A small training job, in which one rank does something wrong at its fifth batch.

As a script it takes the rank and the deed. A config uses `examples` as its provider.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import sampan as sp
from sampan import nn, optim
from sampan.activity import note_progress
from sampan.data import dense_vector, integer_value, provider
from sampan.distributed import rendezvous, world


def raise_an_error():
    raise RuntimeError("the disk is on fire")


def loop_for_ever():
    """It runs the clock of its own idleness fast, so that no healthy rank has a short timeout."""
    while True:
        rendezvous.watchdog._monitor._idle += 1
        time.sleep(0.001)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    """Only now does it promise to report often, so that a slow start cannot pass for silence."""
    watchdog, reports = rendezvous.watchdog, set()
    watchdog.timeout = rendezvous.SHORTEST_TIMEOUT
    while len(reports) < 4:  # the third has surely left, with the promise
        reports.add(watchdog._told_at)
        note_progress()
        time.sleep(0.01)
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
    for x in np.random.default_rng(len(filename)).normal(size=(24, 4)):
        yield {"x": x, "label": int(x[0] > x[1])}


passes = []

if __name__ == "__main__":
    model = nn.Linear(4, 2)
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), lr=0.1), compile=False)
    trainer.fit(batches(int(sys.argv[1]), globals()[sys.argv[2]]))
