"""One rank's failure ends the job, under a plain `mpiexec`, and the right rank is blamed."""

import re
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import sampan as sp
from sampan import nn
from sampan.activity import Activity, doing
from sampan.backends.cpu.toolchain import Toolchain, find_toolchain
from sampan.core.deferred.programs import backend_at
from sampan.distributed import polling
from sampan.distributed.watchdog import (
    MISHAP,
    MISTAKE,
    Failure,
    FailureDetector,
    ProgressMonitor,
    Report,
    State,
    describe,
    is_worth_a_restart,
)

SCRIPT = Path(__file__).with_name("misbehaving.py")
TIMEOUT = 100


def named(job):
    return re.findall(r"\brank (\d+) on ", job.stderr)


def test_an_error_in_one_rank_ends_those_that_wait_for_it_in_a_collective(launch):
    job = launch(2, SCRIPT, 1, "raise_an_error")
    assert (job.returncode, named(job)) == (MISHAP, ["1"])
    assert job.stderr.endswith(": RuntimeError: the disk is on fire\n")
    assert job.stderr.count("in raise_an_error") == 1


def test_a_mistake_of_all_ranks_before_they_have_joined_is_told_once(launch):
    job = launch(2, "-c", "import sampan; open('absent.txt')")
    assert (job.returncode, named(job), job.stderr.count("Traceback")) == (MISTAKE, [], 1)


def test_a_killed_rank_is_named(launch):
    job = launch(2, SCRIPT, 1, "die")
    assert named(job) == ["1"]
    assert "died without an error" in job.stderr
    assert is_worth_a_restart(job.returncode)


def test_a_rank_whose_data_never_come_is_named_with_its_stack(launch):
    job = launch(2, SCRIPT, 1, "loop_for_ever", SAMPAN_HANG_TIMEOUT="200")
    assert (job.returncode, named(job)) == (MISHAP, ["1"])
    assert "in loop_for_ever" in job.stderr
    assert "no progress in 200 s" in job.stderr


def test_a_frozen_rank_0_is_named_by_another_rank(launch):
    job = launch(2, SCRIPT, 0, "freeze")
    assert (job.returncode, named(job)) == (MISHAP, ["0"])
    assert "no answer in 2 s" in job.stderr


def blamed(now, *histories):
    """A history has a rank's states by the times when it entered them. None is falling silent."""
    detector = FailureDetector(range(len(histories)), TIMEOUT)
    for rank, history in enumerate(histories):
        for time, state in history.items():
            latest = Report(state or State.WORKING, Failure(f"trouble {rank}"))
            detector.record(rank, latest, time, TIMEOUT)
        if state is not None:
            detector.record(rank, latest, now, TIMEOUT)
    return list(detector.culprits(now, TIMEOUT))


WORKING, SAVING, WAITING, IDLE, STALLED, FAILED, FINISHED, _ = State


@pytest.mark.parametrize(
    ("now", "histories", "culprits"),
    [
        pytest.param(11, [{0: WORKING}, {10: FAILED}], [], id="others may yet fail alike"),
        pytest.param(13, [{0: WORKING}, {11: FAILED}, {10: FAILED}], [2, 1], id="earliest first"),
        pytest.param(10, [{10: FAILED}, {10: FAILED}], [0, 1], id="all have failed"),
        pytest.param(50, [{0: SAVING}, {10: FAILED}], [], id="a save is not cut short"),
        pytest.param(99, [{0: WAITING}, {0: None}], [], id="briefly silent"),
        pytest.param(101, [{0: WAITING}, {0: None}, {0: WAITING}], [1], id="frozen"),
        pytest.param(101, [{0: WAITING}, {100: STALLED}], [1], id="stalled and awaited"),
        pytest.param(900, [{890: WAITING}, {100: STALLED}], [], id="all were slow to read"),
        pytest.param(900, [{0: WAITING}, {0: WORKING}], [], id="slow but progressing"),
        pytest.param(900, [{100: STALLED}, {0: FINISHED}], [], id="a long epilogue on one rank"),
        pytest.param(900, [{100: STALLED}, {0: IDLE}], [], id="a pserver before training"),
        pytest.param(11, [{0: WAITING}, {0: FINISHED}], [1], id="one has left early"),
        pytest.param(99, [{0: WAITING}, {0: WAITING}], [], id="a slow network"),
        pytest.param(101, [{0: WAITING}, {0: WAITING}, {0: IDLE}], [0, 1], id="deadlock"),
    ],
)
def test_who_is_blamed(now, histories, culprits):
    assert blamed(now, *histories) == culprits


class Observer:
    """Looks at the main thread as if twice the timeout had passed since its last look."""

    def __init__(self):
        assert threading.current_thread() is threading.main_thread()
        self.monitor, self.states = ProgressMonitor(is_server=False), []

    def look(self, *_):
        self.states.append(self.monitor.look(2 * TIMEOUT, TIMEOUT).state)
        return True

    def before(self, function):
        return lambda *arguments, **options: self.look() and function(*arguments, **options)


def test_plain_work_stalls_and_waiting_does_not():
    observer = Observer()
    polling.wait_for(observer.look)
    observer.look()
    observer.look()
    assert observer.states == [WAITING, WORKING, STALLED]


def test_running_the_compiler_is_given_longer(monkeypatch):
    command = getattr(find_toolchain(), "command", None) or pytest.skip("there is no C compiler")
    observer = Observer()
    monkeypatch.setattr(subprocess, "run", observer.before(subprocess.run))
    Toolchain(command)
    assert set(observer.states) == {WORKING}


def test_the_compilers_passes_are_given_longer(monkeypatch):
    observer, backend = Observer(), backend_at(None)
    monkeypatch.setattr(backend, "load", observer.before(backend.load))
    sp.compile(lambda x: -x)(sp.ones(2))
    assert observer.states == [WORKING]


def test_a_device_is_given_twice_as_long(fresh, monkeypatch):
    observer, simulated = Observer(), fresh()
    monkeypatch.setattr(simulated.driver, "synchronize", observer.look)
    simulated.device.synchronize()
    simulated.device.synchronize()
    assert observer.states == [WORKING, STALLED]


def test_another_threads_activity_excuses_nothing():
    observer = Observer()
    thread = threading.Thread(target=doing(Activity.STORING)(observer.look))
    thread.start()
    thread.join()
    assert observer.states == [STALLED]


def test_saving_is_given_longer(monkeypatch, tmp_path):
    observer = Observer()
    monkeypatch.setattr("os.fsync", observer.look)
    sp.Snapshot({"x": sp.ones(2)}).save(tmp_path / "x.safetensors")
    assert set(observer.states) == {SAVING}


def test_every_batch_of_training_and_validation_is_progress():
    observer, model = Observer(), nn.Linear(2, 2)

    def batches():
        for _ in range(3):
            yield np.ones((1, 2), np.float32), np.zeros(1, np.int64)
            observer.look()
        observer.look()  # the first without a batch since the last

    optimizer = sp.optim.SGD(model.parameters(), lr=0.1)
    sp.Trainer(model, optimizer, compile=False, progress=False).fit(batches(), batches())
    assert observer.states == [WORKING, WORKING, WORKING, FAILED] * 2


def test_each_distinct_failure_is_told_once():
    hosts, bad = ["a", "a", "b"], Failure("bad", "Traceback\n")
    assert describe({2: bad, 0: Failure("bad; see x"), 1: bad}, hosts) == (
        "Traceback\nsampan: bad; see x\n"
    )
    assert describe({2: Failure("worse"), 1: bad, 0: bad}, hosts) == (
        "sampan: rank 2 on b: worse\nsampan: rank 0 on a, rank 1 on a: bad\n"
    )


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError(), MISTAKE),
        (FloatingPointError(), MISTAKE),
        (FileExistsError(), MISTAKE),
        (ConnectionResetError(), MISHAP),
        (MemoryError(), MISHAP),
    ],
)
def test_only_a_mishap_is_worth_a_restart(error, status):
    assert Failure.of(error).status == status
    assert is_worth_a_restart(status) == (status == MISHAP)
