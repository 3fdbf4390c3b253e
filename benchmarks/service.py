"""The program that a `Worker` runs. It imports one framework and no other."""

from __future__ import annotations

import sys
import time
import traceback
from multiprocessing.connection import Connection

from benchmarks import machine
from benchmarks.contenders import CONTENDERS
from benchmarks.contenders.runner import Output
from benchmarks.target import Target
from benchmarks.worker import WorkerError
from benchmarks.workloads import Workload

RECORDING_STEPS = 3  # a framework that replays steps may run a few before it records one
SLOW_STEP_SECONDS = 1.0  # beside which waking up takes no time worth a step to hide


class Service:
    """What a worker can be asked to do, beginning with `build`."""

    def __init__(self, contender: str) -> None:
        self._contender = CONTENDERS[contender]

    def build(self, workload: Workload, target: Target) -> None:
        kind = self._contender.load(workload)
        if kind is None:
            raise WorkerError("lacks this workload")
        kind.tune_process(target)
        self._memory_after_import = machine.peak_memory()
        self._runner = kind(workload, target)

    def first_step(self) -> tuple[float, Output]:
        """Its seconds and its output."""
        start = time.perf_counter()
        [output] = self._runner.outputs(1)
        self._runner.synchronize()
        seconds = time.perf_counter() - start
        self._runner.forget_tuning_memory()
        return seconds, output

    def outputs(self, steps: int) -> list[Output]:
        return self._runner.outputs(steps)

    def warm_up(self, turn_seconds: float) -> None:
        """Prepare for timing, and find how many steps fill a turn."""
        self._runner.set_dropout(True)
        machine.keep_freed_memory()
        self._runner.time(RECORDING_STEPS)
        steps = 1
        while (seconds := self._runner.time(steps)) * steps < turn_seconds / 8:
            steps *= 4
        self._turn_steps = max(1, round(turn_seconds / seconds))
        self._is_slow = seconds > SLOW_STEP_SECONDS

    def take_turn(self) -> float:
        """The mean seconds for a step."""
        if not self._is_slow:
            self._runner.time(1)  # wakes its threads and refills the processor's caches
        return self._runner.time(self._turn_steps)

    def profile(self, steps: int) -> str:
        self._runner.set_dropout(True)
        return self._runner.profile(steps)

    def memory(self) -> tuple[int, int, int | None]:
        """The peak in bytes: in total, above the level after import, and on an accelerator."""
        peak = machine.peak_memory()
        return peak, peak - self._memory_after_import, self._runner.peak_device_memory()


def serve(service: Service, connection: Connection) -> None:
    while True:
        try:
            request, arguments = connection.recv()
        except EOFError:
            return
        try:
            reply = getattr(service, request)(*arguments)
        except WorkerError as error:
            reply = error
        except Exception as error:
            traceback.print_exc()
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            reply = WorkerError(f"failed: {summary}")
        machine.wait_until_idle()  # whoever is next has the cores to itself
        connection.send(reply)


if __name__ == "__main__":
    serve(Service(sys.argv[1]), Connection(int(sys.argv[2])))
