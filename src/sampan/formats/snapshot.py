"""`Snapshot`: named tensors and JSON metadata in one safetensors file."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from sampan.activity import Activity, doing
from sampan.core.creation import from_numpy
from sampan.core.tensor import Tensor
from sampan.formats.atomic import write_atomically

FORMAT_VERSION = 1
_KEY = "sampan"  # of our one entry in the file's table of strings


class Snapshot:
    """Tensors by name, such as a `state_dict()`, with metadata that JSON can hold.

    Names that refer to one tensor are stored once, and refer to one tensor again when loaded.
    A file holds only numbers and JSON, so loading one runs no code from it.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any] | None = None
    ) -> None:
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"Snapshot: {name} is a {type(value).__name__}, not a tensor")
        self.tensors = dict(tensors)
        self.metadata = dict(metadata or {})

    @doing(Activity.STORING)
    def save(self, path: str | Path) -> None:
        """Write the file. If that fails or is interrupted, an earlier file at `path` survives."""
        aliases = _aliases(self.tensors)
        arrays = {name: x.numpy() for name, x in self.tensors.items() if name not in aliases}
        header = {"format_version": FORMAT_VERSION, "aliases": aliases, "metadata": self.metadata}
        write_atomically(Path(path), safetensors.numpy.save(arrays, {_KEY: json.dumps(header)}))

    @classmethod
    def load(cls, path: str | Path) -> Snapshot:
        """Read a file. One that is damaged, foreign or of a later format is a ValueError."""
        tensors, entries = read_safetensors(path)
        aliases, metadata = _read_header(path, entries, set(tensors))
        return cls(tensors | {alias: tensors[name] for alias, name in aliases.items()}, metadata)


@doing(Activity.STORING)
def read_safetensors(path: str | Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the table of strings of a safetensors file, whoever wrote it."""
    with _opened(path) as file:
        names = file.keys()
        try:
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                importlib.import_module("ml_dtypes")
            tensors = {name: from_numpy(file.get_tensor(name)) for name in names}
        except (TypeError, AttributeError) as error:  # NumPy or Sampan lacks the dtype
            raise ValueError(f"{path} holds a tensor of an unsupported type ({error})") from None
        return tensors, file.metadata() or {}


def read_metadata(path: str | Path) -> dict[str, Any]:
    """That of a snapshot, without reading its tensors."""
    with _opened(path) as file:
        return _read_header(path, file.metadata() or {}, set(file.keys()))[1]


def is_snapshot(path: str | Path) -> bool:
    """Whether `path` is a sound safetensors file that Sampan wrote."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


@contextmanager
def _opened(path: str | Path) -> Iterator[Any]:
    Path(path).open("rb").close()  # Python names the path and the cause; safetensors does not
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or not a safetensors file ({error})") from None


def _read_header(
    path: str | Path, entries: Mapping[str, str], stored: set[str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """The aliases and the metadata of a file that holds the tensors named in `stored`."""
    if _KEY not in entries:
        raise ValueError(f"{path} is a safetensors file, but Sampan did not write it")
    try:
        header = json.loads(entries[_KEY])
    except (ValueError, RecursionError):
        header = None
    match header:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this Sampan reads only up to "
                f"version {FORMAT_VERSION}; upgrade it"
            )
        case {"format_version": 1, "aliases": dict(aliases), "metadata": dict(metadata)} if all(
            isinstance(name, str) and name in stored for name in aliases.values()
        ):
            return aliases, metadata
    raise ValueError(f"{path} is a snapshot whose header is damaged")


def _aliases(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name whose tensor is the same view of the same memory as an earlier one, that."""
    aliases: dict[str, str] = {}
    by_storage: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        sharers = by_storage.setdefault(tensor._storage, [])
        sharers.append(name)
        first = next(other for other in sharers if tensors[other]._steps == tensor._steps)
        if first != name:
            aliases[name] = first
    return aliases
