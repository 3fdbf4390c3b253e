"""The disk cache of built kernels. It is safe to share between processes, and to delete."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path


def directory() -> Path:
    """`SAMPAN_CACHE_DIR`, or a folder in the user's own cache."""
    if chosen := os.environ.get("SAMPAN_CACHE_DIR"):
        return _usable(os.path.abspath(chosen))
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    base = os.environ.get(variable) or os.path.expanduser("~/.cache")
    return _usable(os.path.join(base, "sampan"))


def path_for(*ingredients: str, suffix: str) -> Path:
    """Where the file that is built from `ingredients` belongs."""
    digest = hashlib.sha256("\0".join(ingredients).encode()).hexdigest()
    return directory() / (digest[:32] + suffix)


def publish(path: Path, build: Callable[[Path], object]) -> None:
    """Have `build` write a file in a private folder, then move it into place in one step."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as folder:
        draft = Path(folder, path.name)
        build(draft)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave a library without its contents
        try:
            draft.replace(path)
        except PermissionError:  # on Windows, when another process has built and loaded it first
            if not path.exists():
                raise


@functools.cache
def _usable(folder: str) -> Path:
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"cannot write to the kernel cache {folder} ({error.strerror}), so kernels will be "
            "built again in each process; set SAMPAN_CACHE_DIR to another folder",
            RuntimeWarning,
            stacklevel=1,
        )
        return Path(_temporary().name)
    return Path(folder)


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sampan-", ignore_cleanup_errors=True)
