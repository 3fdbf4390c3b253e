"""Writing a file so that a reader finds either all of it, or what was there before."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """As `open` would, it follows a link, keeps a file's permissions, and writes into a pipe."""
    require_writable(path)
    target = Path(os.path.realpath(path))
    if path.exists() and not target.is_file():  # a rename would replace the device or the pipe
        with naming(path):
            path.write_bytes(content)
        return
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with naming(path):
            with open(partial, "xb") as file:
                with suppress(OSError):  # there may be no earlier file, or no permissions on FAT
                    shutil.copymode(target, partial)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            os.replace(partial, target)
    finally:
        if os.path.lexists(partial):
            partial.unlink()
    _sync_names(target.parent)


def require_writable(path: Path) -> None:
    """A rename asks only the folder, but a file that is read-only is meant to stay."""
    target = Path(os.path.realpath(path))
    places = [path] if path.exists() and not target.is_file() else [target, target.parent]
    if any(x.exists() and not os.access(x, os.W_OK) for x in places):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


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
