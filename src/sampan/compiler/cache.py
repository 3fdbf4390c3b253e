"""The disk cache of built kernels. It is safe to share between processes, and to delete.

Kernels are built in batches. A batch's binary is named by a hash of its contents, so damage shows,
and each kernel has an entry, named by a hash of what it is built from, that names the binary.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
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


def store(entries: Iterable[Path], binary: bytes, suffix: str) -> Path:
    """Keep `binary`, and have each of `entries` name it. Returns where it is."""
    path = _path_of(binary, suffix)
    write(path, binary)
    for entry in entries:
        write(entry, path.name.encode())
    return path


def find(entries: Iterable[Path]) -> dict[Path, Path]:
    """The binary of each entry that has a sound one. Loading a damaged one could crash."""
    found, is_sound = {}, {}
    for entry in entries:
        with contextlib.suppress(OSError, ValueError):  # never built, or damaged
            path = directory() / entry.read_text(encoding="utf-8")
            if path not in is_sound:
                is_sound[path] = path == _path_of(path.read_bytes(), path.suffix)
            if is_sound[path]:
                found[entry] = path
    return found


def write(path: Path, contents: bytes) -> None:
    publish(path, lambda draft: draft.write_bytes(contents))


def publish(path: Path, build: Callable[[Path], object]) -> None:
    """Have `build` write a file in a private folder, then move it into place in one step."""
    with private_folder(path.parent) as folder:
        draft = Path(folder, path.name)
        build(draft)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave a file without its contents
        try:
            draft.replace(path)
        except PermissionError:  # on Windows, when another process has built and loaded it first
            if not path.exists():
                raise


def private_folder(parent: Path) -> tempfile.TemporaryDirectory[str]:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=parent, prefix="building-")


def _path_of(binary: bytes, suffix: str) -> Path:
    return path_for(hashlib.sha256(binary).hexdigest(), suffix=suffix)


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
