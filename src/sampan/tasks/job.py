"""A training job: a task, its files and its settings, from a command line or a config file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sampan.data.config import read_config
from sampan.nn.parameter import weight_limit
from sampan.tasks import local_paths, run
from sampan.tasks.registry import task_named
from sampan.tasks.settings import OF_THE_JOB, Launching, overridden
from sampan.tasks.task import Scores, TaskModel


@dataclasses.dataclass(frozen=True)
class Job:
    task: str
    data: Sequence[Path] = ()
    valid: Sequence[Path] = ()
    out: Path | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    resume: bool = False

    @staticmethod
    def read(path: str | Path) -> Job:
        """Paths in the file are relative to it. Keys that are not a job's own are settings."""
        values, folder = read_config(path), Path(path).parent

        def paths(key: str) -> list[Path]:
            named = values.pop(key, [])
            named = [named] if isinstance(named, str) else named
            if not isinstance(named, list) or not all(isinstance(name, str) for name in named):
                raise ValueError(f"{path}: {key} must be a path in quotes, or a list of them")
            return [folder / os.path.expanduser(name) for name in named]

        task = values.pop("task", "custom" if values.keys() & {"network", "provider"} else None)
        if not isinstance(task, str):
            raise ValueError(f'{path} must name its task, as in: task = "classify-text"')
        data, valid, out = paths("data"), paths("valid"), paths("out")
        if len(out) > 1:
            raise ValueError(f"{path}: out must be one directory")
        resume = values.pop("resume", False)
        if not isinstance(resume, bool):
            raise ValueError(f"{path}: resume must be true or false, not {resume!r}")
        settings = {key.replace("-", "_"): value for key, value in values.items()}
        for key in values.keys() - settings.keys():
            if (twin := key.replace("-", "_")) in values:
                raise ValueError(f"{path}: {twin} is given twice, once as {key}")
        try:
            kind = task_named(task).settings_type
            kind.require_known(settings, OF_THE_JOB)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        for name in local_paths.INPUTS:
            named = settings.get(name)
            if (
                isinstance(named, str)
                and named not in kind.choices(name)
                and _is_beside(named, folder)
            ):
                settings[name] = str(folder.absolute() / named)
        for name in local_paths.OUTPUTS:
            if isinstance(named := settings.get(name), str):
                settings[name] = str(folder / named)
        for name in local_paths.ARGUMENTS:
            if isinstance(table := settings.get(name), dict):
                settings[name] = {key: _located(x, folder) for key, x in table.items()}
        return Job(task, data, valid, out[0] if out else None, settings, resume)

    def with_settings(self, settings: Mapping[str, Any]) -> Job:
        return dataclasses.replace(self, settings=overridden(self.settings, settings))

    def launching(self) -> Launching:
        return Launching(**Launching.among(self.settings))

    @weight_limit()
    def run(self) -> tuple[TaskModel[Any, Any], Scores]:
        kind = self._checked_task()
        if self.out is None:
            raise ValueError("name a directory for the model with --out")
        settings, valid = self._without(Launching.names()), self.valid or None
        return run.train(kind, self.data, self.out, valid, resume=self.resume, **settings)

    @weight_limit()
    def untrained(self) -> TaskModel[Any, Any]:
        """The model that `run` would start to train. No file is written."""
        settings = self._without(OF_THE_JOB) | {"device": "cpu"}
        return run.untrained(self._checked_task(), self.data, self.valid or None, settings)

    def _checked_task(self) -> type[TaskModel[Any, Any]]:
        kind = task_named(self.task)
        if not self.data:
            raise ValueError("name the files to train on")
        # Otherwise one could pass for an argument of `train`.
        kind.settings_type.require_known(self.settings, OF_THE_JOB)
        return kind

    def _without(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: x for name, x in self.settings.items() if name not in names}


def is_config(name: str) -> bool:
    return name.lower().endswith(".toml")


def _is_beside(named: str, folder: Path) -> bool:
    """Whether a setting, perhaps with `:name` after it, names something in `folder`."""
    return bool(named) and os.path.exists(folder / (named.rpartition(":")[0] or named))


def _located(value: Any, folder: Path) -> Any:
    """The whole path, if `value` names a file beside the config, so that it holds anywhere."""
    is_file = isinstance(value, str) and os.path.isfile(folder / value)
    return str(folder.absolute() / value) if is_file else value
