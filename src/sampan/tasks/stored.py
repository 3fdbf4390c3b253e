"""What earlier runs and releases stored, and the run's directory that holds it.

A file holds the value of every setting, so a default may change without changing the file's
meaning. One that is added later is absent, and has its default: that must be the old behaviour.
Any other change to a task's metadata takes a new `MODEL_VERSION`, and a step in `upgraded`.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sampan.formats import Snapshot
from sampan.formats.outputs import not_ours, require_no_input
from sampan.formats.snapshot import is_snapshot
from sampan.tasks import local_paths
from sampan.tasks.settings import TaskSettings
from sampan.training import directory
from sampan.training.directory import BEST, CURVE, METRICS, MODEL, SETTINGS, checkpoints, locked

MODEL_VERSION = 1

# Settings that do not change what is learnt, and so may differ when a run is resumed
_INCIDENTAL = ("device", "encoding", "save_every", "keep", "plot")


def upgraded(metadata: Mapping[str, Any], kind: type[TaskSettings], path: Path) -> dict[str, Any]:
    """A model's or a run's metadata as of `MODEL_VERSION`. A later release's is refused."""
    version, settings = metadata.get("model_version", 1), metadata.get("settings")
    if not isinstance(version, int) or version > MODEL_VERSION:
        raise ValueError(
            f"{path} has model version {version!r:.20}, but this Sampan reads only up to "
            f"version {MODEL_VERSION}; upgrade it"
        )
    known = kind.names()
    for name in sorted(settings.keys() - known) if isinstance(settings, dict) else ():
        raise ValueError(
            f"{path} has the setting {name!r:.40}, which this Sampan lacks; upgrade it"
        )
    return {**metadata, "model_version": MODEL_VERSION}


def settings_to_resume(
    begun: Mapping[str, Any], out: Path, kind: type[TaskSettings]
) -> dict[str, Any]:
    """Those that the run in `out` has `begun` with, less any that only the user can give again."""
    settings = local_paths.restored(upgraded(begun, kind, out)["settings"], out)
    left_out = {*kind().about("files"), *kind.naming_code}
    return {name: value for name, value in settings.items() if name not in left_out}


def identity(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's metadata, what must stay the same to resume it, as JSON gives that back."""
    settings = {name: x for name, x in metadata["settings"].items() if name not in _INCIDENTAL}
    return dict(json.loads(json.dumps({**metadata, "settings": settings})))


def as_begun(now: dict[str, Any], out: Path, kind: type[TaskSettings]) -> dict[str, Any]:
    """The identity of the run in `out` as it was written then, if that means the same as `now`.

    The Trainer compares identities to the letter, and would refuse one for lacking a new setting.
    """
    if begun := identity_in(out, now["task"]):
        meant = now | upgraded(begun, kind, out)  # what was not yet recorded cannot differ
        meant.pop("data", None)  # version 0.1's hashes, which each task made in its own way
        with suppress(ValueError):
            meant["settings"] = kind.parse(meant["settings"]).as_stored()
            if identity(meant) == now:
                return begun
    return now


def require_free(
    out: Path,
    task: str,
    also_writes: Sequence[str],
    inputs: Sequence[str | Path],
    resume: bool,
    settings: Mapping[str, Any],
) -> None:
    """Refuse, before any data is read, to replace a file in `out` that is not this run's own."""
    asked = TaskSettings(**{x: settings[x] for x in ("plot", "overwrite") if x in settings})
    names = [SETTINGS, METRICS, BEST, MODEL, *also_writes, *[CURVE] * asked.plot]
    inputs = [*inputs, *(Path(x, MODEL) for x in inputs)]  # a model is named by its directory too
    if not asked.overwrite:
        for name in _not_of_the_run(out, names, resume):
            raise not_ours(out / name, "exists, and is not known to be part of this run")
        if resume and _is_record_edited(out, task):
            raise FileExistsError(
                f"{out / SETTINGS} was edited, but a run resumes with the settings in its "
                "checkpoint; undo that, or add --overwrite to replace the file"
            )
    for name in names:
        require_no_input(out / name, inputs)


def _not_of_the_run(out: Path, names: Sequence[str], resume: bool) -> list[str]:
    """Those of `names` that are in `out`, but that no run of ours has put there.

    This goes by what the files hold, so that a run can be copied to another machine and resumed.
    """
    present = [name for name in names if (out / name).exists()]
    record, saved = local_paths.recorded(out), checkpoints(out)
    if not (record or saved or (out / directory.UNSAVED).exists()):
        lock = out / directory.LOCK  # which locking would empty
        return present + [lock.name] * (lock.is_file() and lock.stat().st_size > 0)
    directory.protect_earlier_run(out, resume)
    is_own = {
        SETTINGS: bool(record),
        MODEL: bool(saved) and is_snapshot(out / MODEL),
        CURVE: bool(record.get("plot")) or (out / directory.EVENTS).is_dir(),
    }
    return [name for name in present if not is_own.get(name, True)]


def make_ready(out: Path, identity: Mapping[str, Any], resume: bool, overwrite: bool) -> None:
    """As late as can be, so that a mistake in the data or the settings costs no earlier run."""
    if resume and checkpoints(out):
        _conceal_paths_in_checkpoint(out, identity)
    elif overwrite:
        directory.discard_run(out)
        if local_paths.recorded(out / directory.REFIT):
            directory.discard_run(out / directory.REFIT)


def _conceal_paths_in_checkpoint(out: Path, now: Mapping[str, Any]) -> None:
    """Paths in the latest checkpoint's identity would be handed on to all that the run writes."""
    if begun := identity_in(out, now["task"]):
        concealed = local_paths.concealed(begun)
        are_same = (
            concealed["settings"].get(x) == now["settings"].get(x) for x in local_paths.NAMES
        )
        if concealed != begun and all(are_same):
            with locked(out):
                snapshot = Snapshot.load(path := checkpoints(out)[-1])
                snapshot.metadata["identity"] |= concealed
                snapshot.save(path)


def _is_record_edited(out: Path, task: str) -> bool:
    """Whether settings.json says other than the latest checkpoint, of the settings in both."""
    record, begun = local_paths.recorded(out), identity_in(out, task).get("settings", {})
    return any(record[x] != begun[x] for x in (record.keys() & begun.keys()) - {*local_paths.NAMES})


def identity_in(out: Path, task: str) -> dict[str, Any]:
    """Empty unless `out` has a sound checkpoint of this task. The Trainer tells of any other."""
    for path in checkpoints(out)[-1:]:
        with suppress(ValueError):
            status = path.stat()
            match _stored_identity(path.absolute(), status.st_ino, status.st_ctime_ns):
                case {"task": found, "settings": dict()} as begun if found == task:
                    return {key: x for key, x in begun.items() if key not in ("model", "trainer")}
    return {}


@functools.lru_cache(1)
def _stored_identity(checkpoint: Path, *version: int) -> Any:
    """Read once for each `version` of the file, since the checksum needs all of it."""
    return Snapshot.load(checkpoint).metadata.get("identity")
