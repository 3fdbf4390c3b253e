"""A run's directory: its files, and the lock that keeps a second job out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from sampan.formats.outputs import remove_partial_files

METRICS = "metrics.jsonl"
BEST = "best.safetensors"
CHECKPOINTS = "checkpoints"
CURVE = "curve.png"
EVENTS = "tensorboard"
# A task adds these.
MODEL = "model.safetensors"
SETTINGS = "settings.json"
REFIT = "refit"  # the directory of a second training, on all the data

LOCK = ".lock"
# Present until the first checkpoint. It tells a run that never had one from one that lost them.
UNSAVED = ".unsaved"
_CHECKPOINT = re.compile(r"step-(\d+)\.safetensors")


@contextmanager
def claim(out: Path, resume: bool) -> Iterator[None]:
    """Have `out` to ourselves, to start a run in or to resume one."""
    with locked(out):
        protect_earlier_run(out, resume)
        if not checkpoints(out):
            (out / UNSAVED).touch()
        remove_partial_files(out)
        remove_partial_files(out / CHECKPOINTS)
        yield


def discard_run(out: Path) -> None:
    """Let a new run start in `out`. The model file stays until that replaces it."""
    with locked(out):
        (out / UNSAVED).touch()
        for path in [*checkpoints(out), out / BEST, out / METRICS]:
            path.unlink(missing_ok=True)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system drops the lock when the process ends, in any way."""
    lock = filelock.FileLock(out / LOCK, timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"{out} is in use by another job; stop that one, or choose another directory"
        ) from None
    except OSError as error:
        raise OSError(f"cannot start a run in {out}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def protect_earlier_run(out: Path, resume: bool) -> None:
    has_files = any((out / name).exists() for name in (METRICS, BEST, MODEL, SETTINGS))
    has_results = has_files and not (out / UNSAVED).exists()
    if not resume and (has_results or checkpoints(out) or (out / BEST).exists()):
        raise FileExistsError(
            f"{out} already holds a run; resume it, remove it, or choose another directory"
        )
    if has_results and not checkpoints(out):
        raise FileExistsError(
            f"{out} holds a run's results but no checkpoint to resume from, and starting afresh "
            "would overwrite them; remove it, or choose another directory"
        )


def checkpoint_path(out: Path, step: int) -> Path:
    return out / CHECKPOINTS / f"step-{step:08}.safetensors"


def checkpoints(out: Path) -> list[Path]:
    """The checkpoints in `out`, the latest last."""
    steps = {
        path: int(match[1])
        for path in (out / CHECKPOINTS).glob("*")
        if (match := _CHECKPOINT.fullmatch(path.name))
    }
    return sorted(steps, key=steps.__getitem__)
