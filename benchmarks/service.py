"""The program that a `Worker` runs. It imports one framework and no other."""

from __future__ import annotations

import sys
import time
import traceback
from multiprocessing.connection import Connection

from benchmarks import machine
from benchmarks.contenders import CONTENDERS
from benchmarks.target import Target
from benchmarks.worker import WorkerError
from benchmarks.workloads import Workload

RECORDING_STEPS = 3  # a framework that replays steps may run a few before it records one


class Service:
    """What a worker can be asked to do, beginning with `build`."""

    def __init__(self, contender: str) -> None:
        self._contender = CONTENDERS[contender]

    def build(self, workload: Workload, target: Target) -> None:
        kind = self._contender.load()
        kind.tune_process(target)
        self._memory_after_import = machine.peak_memory()
        self._training = kind(workload, target)

    def first_step(self) -> tuple[float, float]:
        """Its seconds and its loss."""
        start = time.perf_counter()
        [loss] = self._training.losses(1)
        self._training.synchronize()
        seconds = time.perf_counter() - start
        self._training.forget_tuning_memory()
        return seconds, loss

    def losses(self, steps: int) -> list[float]:
        return self._training.losses(steps)

    def warm_up(self, steps: int) -> float:
        """Prepare for timing, and estimate the seconds a step."""
        self._training.set_dropout(True)
        machine.keep_freed_memory()
        self._training.time(RECORDING_STEPS)
        return self.time(steps)

    def time(self, steps: int) -> float:
        self._training.time(1)  # wakes its threads and refills the processor's caches
        return self._training.time(steps)

    def profile(self, steps: int) -> str:
        self._training.set_dropout(True)
        return self._training.profile(steps)

    def memory(self) -> tuple[int, int, int | None]:
        """The peak in bytes: in total, above the level after import, and on an accelerator."""
        peak = machine.peak_memory()
        return peak, peak - self._memory_after_import, self._training.peak_device_memory()


def serve(service: Service, connection: Connection) -> None:
    while True:
        try:
            request, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(getattr(service, request)(*arguments))
        except Exception as error:
            traceback.print_exc()
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            connection.send(WorkerError(f"failed: {summary}"))


if __name__ == "__main__":
    serve(Service(sys.argv[1]), Connection(int(sys.argv[2])))
