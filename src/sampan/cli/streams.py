"""Standard output, whatever the locale and whoever reads it."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def results() -> Iterator[None]:
    """A file or a pipe gets UTF-8, and a terminal gets escapes for what it cannot show.

    All is written by the end of the block, so that a failure to write is raised in it.
    """
    stream = sys.stdout
    if not isinstance(stream, io.TextIOWrapper):
        yield
        return
    stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        _flush(stream)


def _flush(stream: io.TextIOWrapper) -> None:
    try:
        stream.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # or Python would try again as it exits
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OSError(error.errno, error.strerror, "standard output") from None
