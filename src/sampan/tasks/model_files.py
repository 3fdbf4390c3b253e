"""What a path holds, for all that open one: loading a model, importing and inspecting."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Literal, TypeAlias

from sampan.formats.pretrained import Pretrained
from sampan.formats.snapshot import is_snapshot
from sampan.training.directory import BEST, MODEL, SETTINGS, checkpoints

# "Sampan" is a run's directory or a snapshot, "published" a hub id or its folder, and "weights"
# anything else, which only the readers of weights can tell apart.
Format: TypeAlias = Literal[
    "Sampan", "published", "ONNX", "TOML", "Caffe text", "Caffe weights", "PyTorch", "weights"
]

_BY_SUFFIX: dict[str, Format] = {
    ".onnx": "ONNX",
    ".toml": "TOML",
    ".prototxt": "Caffe text",
    ".pbtxt": "Caffe text",
    ".caffemodel": "Caffe weights",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
}
# Files that are only a part of a model, with the arguments that make it whole
_TO_IMPORT = {
    "Caffe text": "{} WEIGHTS.caffemodel",
    "Caffe weights": "DEFINITION.prototxt {}",
    "PyTorch": "{} --set network=NAME",
}


def format_of(name: str | Path) -> Format:
    path = Path(name)
    if not path.is_dir() and path.suffix.lower() in _BY_SUFFIX:
        return _BY_SUFFIX[path.suffix.lower()]
    if is_published(path):
        return "weights" if path.is_file() else "published"
    is_ours = is_snapshot(path) or any((path / x).exists() for x in (MODEL, SETTINGS))
    return "Sampan" if is_ours else "weights"


def is_published(name: str | Path) -> bool:
    """Whether `name` may be another library's weights, their folder, or a hub id.

    A missing path looks like a hub id, but is taken for a slip if the folder above it exists.
    """
    path = Path(name)
    if path.is_dir():
        weights = list(path.glob("*.safetensors"))
        is_ours = (path / SETTINGS).exists() or any(map(is_snapshot, weights))
        return not is_ours and (bool(weights) or (path / "config.json").exists())
    if path.exists() or path.parent.is_dir() or path.suffix == ".safetensors":
        return path.is_file() and not is_snapshot(path)
    return Pretrained.could_be(path.as_posix())


def model_file(path: str | Path) -> Path:
    """The model that `path` means: the file itself, or the one in a run's directory."""
    path = Path(path)
    if not path.is_dir():
        if arguments := _TO_IMPORT.get(format_of(path)):
            raise ValueError(
                f"{path} must be imported first, as in: sampan import "
                f"{arguments.format(shlex.quote(str(path)))} --out model.safetensors"
            )
        return path
    if (path / MODEL).exists():
        return path / MODEL
    cures = [f"use {path / BEST}, the best model so far"] if (path / BEST).exists() else []
    cures += ["finish the run with --resume"] if checkpoints(path) else []
    cure = ", or ".join(cures) or "name the directory that `sampan train` had as --out"
    raise FileNotFoundError(f"{path} has no {MODEL}; {cure}")
