"""Runs in processes of their own, which get real signals. This file is also their program."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import assert_same
from training_cases import At, batch, fit_stateful, records_in, saved_steps, shifting_trainer

from sampan.training import Callback

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def fit(out, *callbacks, save_every=1):
    trainer = {"compile": True, "callbacks": callbacks, "progress": False}
    options = {"save_every": save_every, "keep": 1, "statistics_every": 5}
    return fit_stateful(out, steps=60, trainer=trainer, resume=True, **options)


class Announce(Callback):
    """Tells the test of its `nth` step in this process, and waits for a word at `gate`."""

    def __init__(self, nth, gate):
        self.left, self.gate = nth, gate

    def on_step(self, run, loss):
        self.left -= 1
        if self.left == 0:
            if self.gate == "save":
                os.replace = self.hold_half_written
            else:
                self.announce()
        if (self.left == 0 and self.gate == "step") or run.step == 60:
            sys.stdin.readline()  # at step 60 too, so that no run ends before it is killed

    def announce(self):
        print("ready", flush=True)

    def hold_half_written(self, partial, path):
        os.truncate(partial, os.path.getsize(partial) // 2)
        self.announce()
        sys.stdin.readline()


@contextmanager
def job(out, nth, gate, save_every=1):
    """A process that has made `nth` steps."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with subprocess.Popen(
        [sys.executable, __file__, out, str(nth), gate, str(save_every)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return fit(out), records_in(out), (out / "best.safetensors").read_bytes()


def assert_finishes_as(unbroken, out):
    weights, records, best = unbroken
    assert_same(fit(out), weights)
    assert records_in(out) == records
    assert (out / "best.safetensors").read_bytes() == best
    assert not list(out.rglob("*.partial"))


def test_a_run_killed_at_random_moments_and_inside_saves_ends_the_same(unbroken, tmp_path):
    chance = random.Random(0)
    for gate in ["none", "save", "save", "none"]:
        left = 59 - max(saved_steps(tmp_path), default=0)
        with job(
            tmp_path, min(chance.randint(2, 7), max(left, 1)), gate if left else "none"
        ) as process:
            time.sleep(chance.uniform(0, 0.02))
        assert process.returncode == -signal.SIGKILL
        if gate == "save" and left:
            assert list(tmp_path.rglob("*.partial"))
    assert saved_steps(tmp_path)
    assert_finishes_as(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143)]
)
def test_a_signal_saves_a_checkpoint_first(unbroken, tmp_path, number, status):
    with job(tmp_path, 11, "step", save_every=100) as process:
        process.send_signal(number)
        process.communicate(b"go on\n")
    assert (process.returncode, saved_steps(tmp_path)) == (status, [11])
    assert_finishes_as(unbroken, tmp_path)


def test_two_jobs_cannot_share_a_directory_until_one_dies(unbroken, tmp_path):
    with job(tmp_path, 3, "step"), pytest.raises(BlockingIOError, match="in use by another job"):
        fit(tmp_path)
    assert_finishes_as(unbroken, tmp_path)


def test_a_second_ctrl_c_does_not_wait_and_the_handlers_are_put_back(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    press = At(1, lambda run: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        shifting_trainer(callbacks=[press, press]).fit([batch(1)], out=tmp_path)
    assert saved_steps(tmp_path) == []
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_can_be_terminated(tmp_path):
    statuses = []

    def fork(run):
        if (worker := os.fork()) == 0:
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))

    shifting_trainer(callbacks=[At(1, fork)]).fit([batch(1)], out=tmp_path)
    assert statuses == [-signal.SIGTERM]


def test_a_run_may_be_on_another_thread(tmp_path):
    thread = threading.Thread(target=lambda: shifting_trainer().fit([batch(1)], out=tmp_path))
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [1]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    out, nth, gate, save_every = sys.argv[1:]
    fit(Path(out), Announce(int(nth), gate), save_every=int(save_every))
