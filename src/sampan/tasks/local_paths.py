"""Keeping this machine's paths out of the files that travel: models, checkpoints and exports.

They store "/home/ann/words.txt" as "<local 5d41402a>/words.txt", with a checksum that tells the
file from another of its name. The paths themselves stay in the run's settings.json, from which
they are put back when the run is loaded or resumed.
"""

from __future__ import annotations

import glob
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sampan.formats.pretrained import Pretrained
from sampan.training.directory import SETTINGS

# The settings, of any task, that may be paths. Those of code are followed by ":NAME".
INPUTS = ("model", "vectors", "labels", "mean_image", "network", "provider")
OUTPUTS = ("confusion",)
ARGUMENTS = ("network_args", "provider_args")  # tables whose values may be
NAMES = (*INPUTS, *OUTPUTS, *ARGUMENTS)

_CONCEALED = re.compile(r"<local( [0-9a-f]{8})?>/([^/]*)")
# Two parts at least, since "/" and "/n" are likelier to be a separator and a tag
_ROOTED = re.compile(r"(/[^/\s][^/]*|~[\w.-]*|\.\.?|file:/*)/[^/]|([A-Za-z]:|\\\\[^\\]+)[\\/]\w")
_BYTES_HASHED = 1 << 20  # word vectors take gigabytes


def concealed(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or a run's metadata without local paths. Doing it again changes nothing."""
    settings = {name: _concealed(name, x) for name, x in metadata["settings"].items()}
    result = {**metadata, "settings": settings}
    if "config" in metadata:  # a published model's, which often tells where that was saved
        result["config"] = _each_text(metadata["config"], _without_folders_if_rooted)
    return result


def restored(settings: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """With the paths that the directory `run` has on record, if they lead to the same files."""
    wanted = [name for name, value in settings.items() if _first_concealed(name, value)]
    record = recorded(run) if wanted else {}
    found = [x for x in wanted if x in record and _concealed(x, record[x]) == settings[x]]
    return {**settings, **{name: record[name] for name in found}}


def recorded(run: Path) -> dict[str, Any]:
    """The settings in a directory's settings.json. There are none unless a task wrote that."""
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()) if (path := run / SETTINGS).is_file() else {}:
            case {"held_out": _, "save_every": _} as settings:
                return dict(settings)
    return {}


def _first_concealed(name: str, value: Any) -> str | None:
    """The name of a file whose path the setting has lost, if there is one."""
    texts = _texts(value) if name in NAMES else ()
    return next((match[2] for match in map(_CONCEALED.fullmatch, texts) if match), None)


def require_located(name: str, value: Any) -> None:
    if (file := _first_concealed(name, value)) is not None:
        raise ValueError(
            f"the setting {name} named the file {file!r}, which is not stored with its path, and "
            f"has moved or changed; give it again with --set {name}=..."
        )


def located(name: str, arguments: Mapping[str, Any] | None, code: str) -> dict[str, Any]:
    """The `arguments` for the user's `code`. Files are looked for near that, and near here."""

    def find(text: str) -> str:
        if (match := _CONCEALED.fullmatch(text)) and match[1]:
            for folder in Path(os.path.expanduser(code)).parent, Path():
                for path in [folder / match[2], *folder.glob(f"*/{glob.escape(match[2])}")]:
                    if _without_folders(str(path.absolute())) == text:
                        return str(path.absolute())
        return text

    found: dict[str, Any] = _each_text(dict(arguments or {}), find)
    require_located(name, found)
    return found


def inputs_in(settings: Mapping[str, Any]) -> list[str]:
    """Whatever may be the name of a file that the settings have read."""
    return [text for name in (*INPUTS, *ARGUMENTS) for text in _texts(settings.get(name))]


def _concealed(name: str, value: Any) -> Any:
    if name in ARGUMENTS:
        return _each_text(value, _without_folders_if_path)
    if name not in (*INPUTS, *OUTPUTS) or not isinstance(value, str):
        return value
    is_hub_id = name == "model" and Pretrained.could_be(value) and not os.path.exists(value)
    return value if is_hub_id or not _has_folders(value) else _without_folders(value)


def _without_folders_if_path(text: str) -> str:
    is_here = _has_folders(text) and bool(text.strip("/\\.")) and os.path.lexists(text)
    return _without_folders(text) if is_here else _without_folders_if_rooted(text)


def _without_folders_if_rooted(text: str) -> str:
    return _without_folders(text) if _ROOTED.match(text) else text


def _has_folders(text: str) -> bool:
    return "/" in text or "\\" in text


def _without_folders(text: str) -> str:
    if _CONCEALED.fullmatch(text):
        return text
    path, checksum = os.path.expanduser(text), ""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            crc = zlib.crc32(b"%d\n%b" % (os.path.getsize(path), file.read(_BYTES_HASHED)))
            checksum = f" {crc:08x}"
    is_home = os.path.abspath(path) == os.path.expanduser("~")  # whose name is the user's
    name = "~" if is_home else re.split(r"[/\\]", text.rstrip("/\\"))[-1]
    return f"<local{checksum}>/{name}"


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_each_text(key, change): _each_text(x, change) for key, x in value.items()}
    if isinstance(value, list):
        return [_each_text(x, change) for x in value]
    return change(value) if isinstance(value, str) else value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        yield from (text for x in value for text in _texts(x))
