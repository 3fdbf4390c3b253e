"""`save` and `load`: nested state in a snapshot, under PyTorch's names."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import IO, Any, TypeAlias

from sampan.core.device import Device
from sampan.formats.nested import pack, unpack
from sampan.formats.snapshot import Snapshot, is_snapshot

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_KEY = "$saved"  # of the structure, in the snapshot's metadata


def save(obj: Any, f: File) -> None:
    """Write tensors, arrays, numbers and text, in any dicts, lists and tuples, to a path or file.

    The file is a `Snapshot`, not a pickle. So save a module's `state_dict()`, not the module.
    """
    tensors, structure = pack(obj)
    snapshot = Snapshot(tensors, {_KEY: structure})
    if isinstance(f, str | os.PathLike):
        snapshot.save(Path(f))
        return
    with tempfile.TemporaryDirectory() as folder:
        snapshot.save(path := Path(folder, "saved"))
        f.write(path.read_bytes())


def load(f: File, map_location: str | Device | None = None, *, weights_only: bool = True) -> Any:
    """What `save` wrote, or the tensors of any other snapshot, on the device `map_location`.

    No code is run from the file, whatever `weights_only` is.
    """
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "saved")).write_bytes(f.read())
            return load(path, map_location)
    try:
        snapshot = Snapshot.load(Path(f))
    except ValueError as error:
        if is_snapshot(Path(f)):
            raise
        advice = "sampan.formats.read_weights reads the files of PyTorch and other systems"
        raise ValueError(f"{error}; {advice}") from None
    device = Device(map_location or "cpu")
    moved = {tensor: tensor.to(device) for tensor in snapshot.tensors.values()}
    tensors = {name: moved[tensor] for name, tensor in snapshot.tensors.items()}
    if _KEY not in snapshot.metadata:
        return tensors
    try:
        return unpack(tensors, snapshot.metadata[_KEY])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise ValueError(f"{f} is a snapshot whose structure is damaged") from None
