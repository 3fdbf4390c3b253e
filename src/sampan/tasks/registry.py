"""The tasks by name, Sampan's own and others', and opening the model of any."""

from __future__ import annotations

import functools
import importlib
import os
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from sampan.core.device import Device
from sampan.formats import Snapshot
from sampan.tasks import user_code
from sampan.tasks.model_files import format_of, model_file
from sampan.tasks.task import TaskModel

K = TypeVar("K", bound=type[TaskModel[Any, Any]])

# Each is the module of that name in this package, which is imported on first use.
TASKS = (
    "language-model",
    "classify-text",
    "classify-images",
    "tag",
    "translate",
    "recommend",
    "series",
    "rbm",
    "custom",
    "network",
)


_registered: dict[str, type[TaskModel[Any, Any]]] = {}


def register(kind: K) -> K:
    """A decorator that makes a task's class known to `train` and `load`, by its `task`.

    The `sampan` command finds it if SAMPAN_TASKS names its file, or if an installed package has
    its module as an entry point in the group "sampan.tasks".
    """
    if kind.task in TASKS and not kind.__module__.startswith(f"{__package__}."):
        raise ValueError(f"Sampan has a task named {kind.task!r}; choose another name")
    _registered[kind.task] = kind
    return kind


def find_task(name: str) -> type[TaskModel[Any, Any]] | None:
    if name in TASKS:
        importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
    elif name not in _registered:
        _import_other_tasks(os.environ.get("SAMPAN_TASKS", ""))
    return _registered.get(name)


def task_named(name: str) -> type[TaskModel[Any, Any]]:
    if kind := find_task(name):
        return kind
    names = ", ".join(dict.fromkeys([*TASKS, *_registered]))
    raise ValueError(f"there is no task {name!r}; the tasks are: {names}")


def load(path: str | Path, device: str | Device = "auto") -> TaskModel[Any, Any]:
    """Read the model of any task from its file, or from a run's directory.

    A hub id, or a folder of published weights, gives an image classifier, and an .onnx file a
    model of the `network` task.
    """
    found = format_of(path)
    if found == "ONNX":
        return task_named("network").load(path, device)
    if found == "published" or (found == "weights" and Path(path).is_file()):
        return task_named("classify-images").load(path, device)
    path = model_file(path)
    snapshot = Snapshot.load(path)
    task = snapshot.metadata.get("task")
    if "checkpoint_version" in snapshot.metadata:
        raise ValueError(f"{path} is a checkpoint, which only --resume reads; name its run instead")
    if not isinstance(task, str):
        raise ValueError(f"{path} is a snapshot, but not the model of a task")
    if not (kind := find_task(task)):
        raise ValueError(
            f"{path} is a model for {task!r}, which this Sampan lacks; upgrade it, or name the "
            "file that defines that task in SAMPAN_TASKS"
        )
    return kind.from_snapshot(snapshot, path, device)


@functools.cache
def _import_other_tasks(files: str) -> None:
    """Only what the user has installed or named: never code that a model's file asks for."""
    for entry in metadata.entry_points(group="sampan.tasks"):
        entry.load()
    for path in filter(None, files.split(os.pathsep)):
        with user_code.blamed():
            user_code.run_file(path)
