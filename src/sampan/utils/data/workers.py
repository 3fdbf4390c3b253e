"""The processes that make a `DataLoader`'s batches ahead of the loop.

Workers are asked in turn and answer in turn, so the order needs no sorting. An answer goes through
a file in memory, and the pipe carries only its sizes. So a worker never waits for the loop to read,
and the loop's process needs no thread.
"""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol

import numpy as np

from sampan.core.deferred.tape import current
from sampan.core.device import set_num_threads
from sampan.core.random import manual_seed
from sampan.core.tensor import Tensor

_GRACE = 2.0  # seconds for a worker to finish its batch and leave, before it is killed
_CHECK_EVERY = 1.0  # seconds between looks at a process whose children may hold its pipes open


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any  # this worker's copy


class Fetcher(Protocol):
    dataset: Any

    def batches(self, requests: Iterable[Any]) -> Iterator[Any]: ...


_Order = Enum("_Order", ["FETCH", "RESTART", "STOP"])
_Answer = Enum("_Answer", ["BATCH", "ERROR", "END"])

_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere None."""
    return _info


class WorkerPool:
    """Iterates over the batches of a pass. Its processes end when nothing refers to it."""

    def __init__(
        self,
        fetcher: Fetcher,
        *,
        count: int,
        ahead: int,
        seed: int,
        timeout: float,
        initialise: Callable[[int], None] | None,
        context: Any,
        is_persistent: bool,
    ) -> None:
        self._ahead, self._timeout, self._is_persistent = ahead, timeout, is_persistent
        self._requests: Iterator[Any] = iter(())
        self._owed: deque[_Worker] = deque()  # who was asked for each batch that is still to come
        self._workers: list[_Worker] = []
        self._close = weakref.finalize(self, _stop, self._workers, os.getpid())
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        current.tape.flush()  # or each worker would repeat what is waiting
        for number in range(count):
            info = WorkerInfo(number, count, seed + number, fetcher.dataset)
            self._workers.append(_Worker(context, fetcher, info, initialise, ahead))

    @property
    def is_closed(self) -> bool:
        return not self._close.alive

    def start_pass(self, requests: Iterable[Any]) -> None:
        with self._closing_on_error():
            while self._owed:  # from a pass that was left early
                self._owed.popleft().receive(self._timeout)
            self._requests = iter(requests)
            for worker in self._workers:
                worker.send(_Order.RESTART)
            for worker in self._workers * self._ahead:
                self._ask(worker)

    def __iter__(self) -> WorkerPool:
        return self

    def __next__(self) -> Any:
        while self._owed:
            if self.is_closed:
                raise RuntimeError("DataLoader: this pass has failed; start another")
            with self._closing_on_error():
                worker = self._owed[0]
                kind, value = worker.receive(self._timeout)
                self._owed.popleft()
                if kind is not _Answer.END:
                    self._ask(worker)
            if kind is _Answer.BATCH:
                return value
            if kind is _Answer.ERROR:
                try:
                    raise value
                finally:
                    del value  # or a cycle through the traceback would keep the workers alive
        if not self._is_persistent:
            self._close()
        raise StopIteration

    def _ask(self, worker: _Worker) -> None:
        for request in self._requests:
            worker.send(_Order.FETCH, request)
            self._owed.append(worker)
            return

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """After Ctrl-C, say, half a message may be left in a pipe."""
        try:
            yield
        except BaseException:
            self._close()
            raise


class _Worker:
    """One process, as the loop sees it."""

    def __init__(
        self,
        context: Any,
        fetcher: Fetcher,
        info: WorkerInfo,
        initialise: Callable[[int], None] | None,
        ahead: int,
    ) -> None:
        self._number = info.id
        self._files = deque(_memory_file() for _ in range(ahead))  # both sides take them in turn
        self._pipe, other_end = context.Pipe()
        arguments = other_end, self._files, fetcher, info, initialise
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        with other_end:
            self.process.start()

    def send(self, order: _Order, request: Any = None) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says what has become of it
            self._pipe.send((order, request))

    def receive(self, timeout: float) -> tuple[_Answer, Any]:
        began = time.monotonic()
        while not self._pipe.poll(min(timeout or _CHECK_EVERY, _CHECK_EVERY)):
            if not self.process.is_alive() and not self._pipe.poll():
                raise self._death()
            if timeout and time.monotonic() - began >= timeout:
                raise RuntimeError(
                    f"DataLoader timed out after {timeout} seconds, in worker {self._number}"
                )
        try:
            kind, sizes = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        parts = [np.empty(size, np.uint8) for size in sizes]
        with _next_file(self._files, "rb") as file:
            for part in parts:
                file.readinto(part)
        return kind, pickle.loads(parts[0].data, buffers=parts[1:])

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        for connection in (self._pipe, *self._files):
            connection.close()

    def _death(self) -> RuntimeError:
        self.process.join(_GRACE)
        code = self.process.exitcode or 0
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"left with status {code}"
        return RuntimeError(
            f"DataLoader: worker {self._number} {how}. It may have run out of memory; "
            "num_workers=0 runs the dataset in this process"
        )


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # a forked process has only a copy of the pool
        return
    deadline = time.monotonic() + _GRACE
    try:
        for worker in workers:
            worker.send(_Order.STOP)
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.close()


def _memory_file() -> Connection:
    """A file without a name, as a `Connection` so that every start method can hand it over."""
    if hasattr(os, "memfd_create"):
        return Connection(os.memfd_create("sampan-batch"))
    with tempfile.TemporaryFile() as file:
        return Connection(os.dup(file.fileno()))


def _next_file(files: deque[Connection], mode: str) -> Any:
    files.rotate()
    os.lseek(files[0].fileno(), 0, os.SEEK_SET)
    return open(files[0].fileno(), mode, closefd=False)


# What follows runs in a worker.


def _serve(
    pipe: Connection,
    files: deque[Connection],
    fetcher: Fetcher,
    info: WorkerInfo,
    initialise: Callable[[int], None] | None,
) -> None:
    _become_worker(info)
    latest: list[Any] = [None]
    requests = (latest[0] for _ in itertools.count())
    batches: Iterator[Any] | None = None
    for order, request in _orders(pipe):
        if order is _Order.RESTART:
            batches = None
            continue
        latest[0] = request
        try:
            if initialise:
                initialise(info.id)
                initialise = None
            batches = batches or fetcher.batches(requests)
            batch = next(batches, _Answer.END)
            kind = _Answer.END if batch is _Answer.END else _Answer.BATCH
            parts = _pickled(batch)
        except Exception as error:
            kind, parts = _Answer.ERROR, _pickled(_portable(error, info.id))
        with _next_file(files, "wb") as file:
            file.writelines(parts)
        with contextlib.suppress(ConnectionError):
            pipe.send((kind, [len(part) for part in parts]))


def _become_worker(info: WorkerInfo) -> None:
    global _info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loop's process decides what Ctrl-C means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # its handler may save a checkpoint
    gc.freeze()  # a collection would copy every page of inherited objects
    _info = info
    set_num_threads(1)
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(divmod(info.seed, 2**32))


def _orders(pipe: Connection) -> Iterator[tuple[_Order, Any]]:
    """Until the loop's process has gone, or says to stop, which overtakes all else."""
    parent: Any = multiprocessing.parent_process()
    waiting: deque[tuple[_Order, Any]] = deque()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            ready = wait([pipe, parent.sentinel], 0 if waiting else None)
            if parent.sentinel in ready:
                return
            if not ready:
                yield waiting.popleft()
            elif (message := pipe.recv())[0] is _Order.STOP:
                return
            else:
                waiting.append(message)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad and not value.is_leaf:
            raise RuntimeError(
                "DataLoader: gradients cannot flow back to a worker; detach() the examples, "
                "or use num_workers=0"
            )
        return NotImplemented


def _pickled(value: Any) -> list[memoryview]:
    """The pickle, and then the memory of each array, which it does not copy."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream, 5, buffer_callback=buffers.append).dump(value)
    return [stream.getbuffer(), *(x.raw() for x in buffers)]


def _portable(error: Exception, number: int) -> Exception:
    """The error with its traceback as a note, or a plain one if it does not survive a pickle."""
    note = f"In DataLoader's worker {number}:\n{traceback.format_exc().rstrip()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
