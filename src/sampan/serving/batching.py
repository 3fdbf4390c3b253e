"""One thread that runs the model, on as many of the waiting requests at once as can share a batch.

It never waits for a batch to fill: those who came while the last one ran make up the next.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from sampan.serving import limits
from sampan.serving.limits import RefusalError

Outputs: TypeAlias = Future[list[Any]]


class Job(NamedTuple):
    function: Callable[[list[Any]], Sequence[Any]]  # gives an output for each input
    inputs: Sequence[Any]
    key: Hashable  # jobs with equal keys have the same function, and may share a call of it


class Batcher:
    def __init__(self) -> None:
        self._waiting: dict[Outputs, Job] = {}  # the oldest first
        self._lock = threading.Lock()
        self._is_working = False
        self._thread = ThreadPoolExecutor(1, "sampan-model")

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> Outputs:
        """Cancelling the result gives up the job's place in the queue."""
        outputs: Outputs = Future()
        outputs.add_done_callback(self._forget)
        with self._lock:
            if len(self._waiting) >= limits.MAX_WAITING:
                raise RefusalError(503, f"{len(self._waiting)} requests are already waiting")
            self._waiting[outputs] = job
            if not self._is_working:
                self._is_working = True
                self._thread.submit(self._work)
        return outputs

    def _forget(self, outputs: Outputs) -> None:
        with self._lock:
            self._waiting.pop(outputs, None)

    def _work(self) -> None:
        while batch := self._next_batch():
            if wanted := [(x, job) for x, job in batch.items() if x.set_running_or_notify_cancel()]:
                _run(wanted)

    def _next_batch(self) -> dict[Outputs, Job]:
        """The oldest job, and those that can join it."""
        with self._lock:
            if not self._waiting:
                self._is_working = False
                return {}
            (oldest, first), *others = self._waiting.items()
            batch, room = {oldest: first}, limits.BATCH_INPUTS - len(first.inputs)
            for outputs, job in others:
                if job.key == first.key and len(job.inputs) <= room:
                    batch[outputs] = job
                    room -= len(job.inputs)
            for outputs in batch:
                del self._waiting[outputs]
            return batch


def _run(batch: list[tuple[Outputs, Job]]) -> None:
    """A batch that fails is halved until the jobs at fault are alone."""
    first_outputs, first = batch[0]
    try:
        found = iter(first.function([x for _, job in batch for x in job.inputs]))
    except BaseException as error:  # whatever it is, the thread must go on
        if len(batch) == 1:
            first_outputs.set_exception(error)
            return
    else:
        for outputs, job in batch:
            outputs.set_result(list(islice(found, len(job.inputs))))
        return
    # Outside the handler, whose traceback holds all that the failed call had made
    _run(batch[: len(batch) // 2])
    _run(batch[len(batch) // 2 :])
