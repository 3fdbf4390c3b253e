"""A run's directory: its files, and the lock that keeps a second job out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from sampan.formats.atomic import remove_partial_files

METRICS = "metrics.jsonl"
BEST = "best.safetensors"
CHECKPOINTS = "checkpoints"
# A task adds these two.
MODEL = "model.safetensors"
SETTINGS = "settings.json"

_LOCK = ".lock"
_CHECKPOINT = re.compile(r"step-(\d+)\.safetensors")


@contextmanager
def claim(out: Path, resume: bool) -> Iterator[None]:
    """Have `out` to ourselves. The system drops the lock when the process ends, in any way."""
    lock = filelock.FileLock(out / _LOCK, timeout=0)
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
        _protect_earlier_run(out, resume)
        remove_partial_files(out)
        remove_partial_files(out / CHECKPOINTS)
        yield
    finally:
        lock.release()


def _protect_earlier_run(out: Path, resume: bool) -> None:
    if not resume and any(
        (out / x).exists() for x in (METRICS, BEST, CHECKPOINTS, MODEL, SETTINGS)
    ):
        raise FileExistsError(
            f"{out} already holds a run; resume it, remove it, or choose another directory"
        )
    if (out / MODEL).exists() and not checkpoints(out):
        raise FileExistsError(
            f"{out} holds a finished model but no checkpoint to resume from, and starting afresh "
            "would overwrite it; remove it, or choose another directory"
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
