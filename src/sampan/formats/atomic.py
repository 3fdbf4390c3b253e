"""Writing a file so that a reader finds either all of it, or what was there before."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with naming(path):
            with open(partial, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            os.replace(partial, path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()
    _sync_names(path.parent)


def remove_partial_files(directory: Path) -> None:
    """Clear up after writers that were killed. None may be at work in `directory`."""
    for path in directory.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        path.unlink()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make the block's system errors name `path`, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _sync_names(directory: Path) -> None:
    """Make a rename last, before the caller goes on to delete an older file."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
