"""A thread that moves operations along while the rank computes.

MPICH does nothing for a nonblocking collective between calls to MPI: a sum that is left alone takes
as long to wait for as one that has just started. Native kernels and devices release the GIL, so a
thread can poll meanwhile. It naps between polls, and so needs no core of its own.
"""

from __future__ import annotations

import atexit
import functools
import threading
import time

from sampan.distributed.group import Pending

_NAP = 0.0005  # seconds; at this pace, 16 MB between two local ranks were summed within 40 ms


@functools.cache
def poller() -> Poller | None:
    """This process's, if its MPI allows threads."""
    from mpi4py import MPI

    return Poller() if MPI.Query_thread() == MPI.THREAD_MULTIPLE else None


class Poller:
    def __init__(self) -> None:
        self._lock = threading.Condition()  # MPI lets only one thread at a time ask about a request
        self._adopted: list[Pending] = []
        self._errors: dict[Pending, Exception] = {}
        threading.Thread(target=self._poll, name="sampan-poller", daemon=True).start()
        atexit.register(self._close)  # which comes before the end of MPI

    def adopt(self, pending: Pending) -> None:
        with self._lock:
            self._adopted.append(pending)
            self._lock.notify()

    def wait(self, pending: Pending) -> None:
        """Take an operation back, and finish it on this thread."""
        with self._lock:
            if pending in self._adopted:
                self._adopted.remove(pending)
        if pending in self._errors:
            raise self._errors.pop(pending)
        pending.wait()

    def _poll(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._adopted)
            time.sleep(_NAP)  # first, so as to keep out of the way of a wait that comes at once
            with self._lock:
                self._adopted = [x for x in self._adopted if not self._has_ended(x)]

    def _has_ended(self, pending: Pending) -> bool:
        try:
            return pending.is_done()
        except Exception as error:
            self._errors[pending] = error
            return True

    def _close(self) -> None:
        """Give up on those that an error has left."""
        with self._lock:
            self._adopted.clear()
