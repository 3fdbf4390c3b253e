"""Working through many images on several threads. Pillow releases the GIL while it computes."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from sampan.backends.cpu.processors import default_threads

T = TypeVar("T")
U = TypeVar("U")

_MOST_WORKERS = 16  # by default; more would mostly wait for the GIL
_AHEAD = 4  # items for each worker, so that one slow image does not leave the others idle
_QUIET_SECONDS = 1.0  # work that ends sooner shows no progress
_LOG_SECONDS = 10.0  # between lines, where there is no terminal


def default_workers() -> int:
    return min(default_threads(), _MOST_WORKERS)


def mapped(
    function: Callable[[T], U], items: Iterable[T], workers: int
) -> Generator[U, None, None]:
    """As `map`, with only a few results made before they are asked for."""
    if workers <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers, "sampan-images")
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= _AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def with_progress(items: Iterable[T], total: int, activity: str) -> Generator[T, None, None]:
    """Count on standard error, if it takes long enough for anyone to wonder."""
    live = sys.stderr.isatty()
    due, shown = time.monotonic() + _QUIET_SECONDS, False
    try:
        for done, item in enumerate(items, 1):
            if time.monotonic() >= due or (shown and done == total):
                line = f"{activity}: {done:,}/{total:,}"
                print(f"\r{line}" if live else line, end="" if live else "\n", file=sys.stderr)
                due, shown = time.monotonic() + (0.25 if live else _LOG_SECONDS), True
            yield item
    finally:
        if shown and live:
            print(file=sys.stderr)
