"""Making items on another thread, a few ahead of their use."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from sampan.core.compile import repeatable

T = TypeVar("T")

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt an endless wait
_GRACE_SECONDS = 2.0  # for a worker that is stuck in the user's code, as in a read from a pipe


class _End(NamedTuple):
    error: BaseException | None


def prefetched(
    produce: Callable[[threading.Event], Generator[T, None, None]], ahead: int
) -> Generator[T, None, None]:
    """The items of `produce(cancelled)`, with at most `ahead` made before they are asked for.

    What the producer raises is raised here, after the items before it. Closing or dropping this
    generator ends the thread; a producer that is slow between items should watch `cancelled`.
    """
    cancelled = threading.Event()
    items = produce(cancelled)
    if not ahead:
        yield from items
        return
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room: queue.SimpleQueue[None] = queue.SimpleQueue()  # as a Semaphore, but in C
    for _ in range(ahead - 1):
        room.put(None)

    def work() -> None:
        try:
            with closing(items), repeatable():  # or a resumed run could get other last bits
                for item in items:
                    ready.put(item)
                    room.get()
                    if cancelled.is_set():
                        break
        except BaseException as error:
            ready.put(_End(error))
        else:
            ready.put(_End(None))

    worker = threading.Thread(target=work, name="sampan-loader", daemon=True)
    try:
        worker.start()
        while not isinstance(item := _next_of(ready, worker), _End):
            room.put(None)
            yield item
        if isinstance(item.error, SystemExit):  # or a run would end as if it had succeeded
            raise RuntimeError(f"the loader's worker called exit({item.error})") from item.error
        if item.error:
            raise item.error
    finally:
        cancelled.set()
        room.put(None)
        if worker.is_alive() and worker is not threading.current_thread():  # which may collect us
            worker.join(_GRACE_SECONDS)


def _next_of(ready: queue.SimpleQueue[Any], worker: threading.Thread) -> Any:
    while True:
        try:
            return ready.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if not worker.is_alive() and ready.empty():
                raise RuntimeError(
                    "the loader's worker is gone; a pass that began before a fork cannot go on "
                    "in the child"
                ) from None
