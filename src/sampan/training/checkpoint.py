"""A run's state as a snapshot, and the check that a run is the one that was saved."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sampan.formats import Snapshot
from sampan.formats.nested import pack, unpack

CHECKPOINT_VERSION = 1

_MOST_CHANGES = 5  # named in one message
_LONGEST_VALUE = 60  # of a value that a message quotes


def as_checkpoint(identity: Mapping[str, Any], state: Mapping[str, Any]) -> Snapshot:
    """The tensors of `state` are shared with the snapshot, and all else is copied."""
    tensors, packed = pack(state)
    metadata = {"checkpoint_version": CHECKPOINT_VERSION, "identity": identity, "state": packed}
    return Snapshot(tensors, metadata)


def load_checkpoint(path: Path, identity: Mapping[str, Any]) -> dict[str, Any]:
    """The state in `path`, provided that it was saved with this `identity`."""
    advice = "remove it to resume from the checkpoint before"
    try:
        snapshot = Snapshot.load(path)
    except ValueError as error:
        raise ValueError(f"{error}; {advice}") from None
    match snapshot.metadata:
        case {"checkpoint_version": int(version)} if version > CHECKPOINT_VERSION:
            raise ValueError(
                f"its checkpoint version is {version}, but this Sampan reads only up to "
                f"version {CHECKPOINT_VERSION}; upgrade it"
            )
        case {"checkpoint_version": 1, "identity": dict(saved), "state": dict(packed)}:
            require_same(saved, json.loads(json.dumps(identity)))
            try:
                return dict(unpack(snapshot.tensors, packed))
            except (KeyError, TypeError, ValueError, RecursionError):
                raise ValueError(f"its state is damaged; {advice}") from None
    raise ValueError(f"it is a snapshot, but not a checkpoint; {advice}")


def require_same(saved: dict[str, Any], current: dict[str, Any]) -> None:
    changes = list(_changes(saved, current, ()))
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES} more"]
    if changes:
        raise ValueError(f"{'; '.join(changes)}; undo that, or choose another directory")


def _changes(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), (*path, key))
    elif old != new:
        name = ".".join(path)
        before, after = ("absent" if value is None else str(value) for value in (old, new))
        is_brief = max(len(before), len(after)) <= _LONGEST_VALUE
        yield f"{name} was {before}, and is now {after}" if is_brief else f"{name} has changed"
