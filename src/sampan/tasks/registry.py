"""The tasks by name. Each is a package with `Settings` and `train`, which loads on first use."""

from __future__ import annotations

import importlib
import shlex
from pathlib import Path
from types import ModuleType
from typing import Any

from sampan.core.device import Device
from sampan.formats import Snapshot
from sampan.tasks.model import TaskModel, is_published, model_file

# With the name of each one's model class
TASKS = {
    "language-model": "LanguageModel",
    "classify-text": "TextClassifier",
    "classify-images": "ImageClassifier",
    "tag": "Tagger",
    "translate": "Translator",
    "recommend": "Recommender",
    "series": "SeriesModel",
    "rbm": "RBMModel",
    "custom": "CustomModel",
    "network": "NetworkModel",
}

# Files that are only a part of a model, with the arguments that make it whole
_TO_IMPORT = {
    ".prototxt": "{} WEIGHTS.caffemodel",
    ".caffemodel": "DEFINITION.prototxt {}",
    **dict.fromkeys((".pt", ".pth"), "{} --set network=NAME"),
}


def recipe_for(task: str) -> ModuleType:
    if task not in TASKS:
        raise ValueError(f"there is no task {task!r}; the tasks are: {', '.join(TASKS)}")
    return importlib.import_module(f"sampan.tasks.{task.replace('-', '_')}")


def load(path: str | Path, device: str | Device = "auto") -> TaskModel[Any]:
    """Read the model of any task from its file, or from a run's directory.

    A hub id, or a folder of published weights, gives an image classifier, and an .onnx file a
    model of the `network` task.
    """
    suffix = "" if Path(path).is_dir() else Path(path).suffix.lower()
    if suffix == ".onnx":
        return _model_class("network").load(path, device)
    if suffix in _TO_IMPORT:
        raise ValueError(
            f"{path} must be imported first, as in: sampan import "
            f"{_TO_IMPORT[suffix].format(shlex.quote(str(path)))} --out model.safetensors"
        )
    if is_published(path):
        return _model_class("classify-images").load(path, device)
    path = model_file(path)
    snapshot = Snapshot.load(path)
    task = snapshot.metadata.get("task")
    if "checkpoint_version" in snapshot.metadata:
        raise ValueError(f"{path} is a checkpoint, which only --resume reads; name its run instead")
    if not isinstance(task, str):
        raise ValueError(f"{path} is a snapshot, but not the model of a task")
    if task not in TASKS:
        raise ValueError(f"{path} is a model for {task!r}, which this Sampan lacks; upgrade it")
    return _model_class(task)._from_snapshot(snapshot, path, device)


def _model_class(task: str) -> type[TaskModel[Any]]:
    kind: type[TaskModel[Any]] = getattr(recipe_for(task), TASKS[task])
    return kind
