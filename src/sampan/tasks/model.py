"""What the models of all tasks have in common: one file, and the ways to use it."""

from __future__ import annotations

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from sampan.core.creation import element_limit
from sampan.core.device import Device
from sampan.data.text import Files
from sampan.formats import Snapshot
from sampan.formats.pretrained import Pretrained
from sampan.formats.snapshot import is_snapshot
from sampan.nn import Module
from sampan.tasks.example import Example
from sampan.tasks.predictions import Predictions
from sampan.tasks.settings import TaskSettings
from sampan.training.directory import MODEL, SETTINGS

S = TypeVar("S", bound=TaskSettings)

# Numbers by name. A value may also be a table, as {row: {column: number}}.
Scores: TypeAlias = dict[str, Any]


class TaskModel(ABC, Generic[S]):
    """A network with all that it needs to read its inputs and name its outputs.

    Keywords of `evaluate` and `predict_files` override the settings that are about use, such as
    the columns to read.
    """

    task: ClassVar[str]
    settings_type: ClassVar[type[Any]]
    _has_finite_weights: ClassVar[bool] = True  # a foreign graph's masks need not be

    settings: S
    network: Module

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """What the file needs beside the settings and the weights, as JSON values."""

    @classmethod
    @abstractmethod
    def _rebuild(cls, settings: S, metadata: Mapping[str, Any]) -> Self:
        """An untrained model from what `_describe` gave. The file may have been damaged."""

    @abstractmethod
    def _example(self) -> Example:
        """The network as it is exported."""

    @abstractmethod
    def _evaluate(self, files: Files, settings: S) -> Scores: ...

    @abstractmethod
    def _predict_files(self, files: Files, settings: S) -> Predictions: ...

    def evaluate(self, files: Files, **overrides: Any) -> Scores:
        return self._evaluate(files, self.settings.for_use(overrides))

    def predict_files(self, files: Files, **overrides: Any) -> Predictions:
        """One prediction for each example, in order. The files need no labels."""
        return self._predict_files(files, self.settings.for_use(overrides))

    def save(self, path: str | Path) -> None:
        Snapshot(self.network.state_dict(), self._metadata(self.settings)).save(path)

    def export(self, path: str | Path) -> None:
        """Write the network as an ONNX file, with the vocabularies and classes as its metadata."""
        from sampan.formats import onnx  # few programs need it, and it is slow to import

        module, inputs, axes, outputs = self._exported()
        arguments, metadata = tuple(inputs.values()), {"sampan": json.dumps(self._note())}
        onnx.export(module, arguments, path, list(inputs), outputs, axes, metadata=metadata)

    def _exported(self) -> Example:
        """Without inputs, its module is an `OnnxNet` that is written as it is."""
        return self._example()

    def _note(self) -> dict[str, Any]:
        """What an exported file says about using its network."""
        return self._metadata(self.settings)

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> Self:
        """Read a model file, or the one in a run's directory."""
        path = model_file(path)
        return cls._from_snapshot(Snapshot.load(path), path, device)

    def _metadata(self, settings: S) -> dict[str, Any]:
        return {"task": self.task, "settings": dataclasses.asdict(settings), **self._describe()}

    @classmethod
    def _from_snapshot(cls, snapshot: Snapshot, path: Path, device: str | Device) -> Self:
        task, values = snapshot.metadata.get("task"), snapshot.metadata.get("settings")
        if task != cls.task:
            found = f"a {task} model" if task else "a snapshot of no task"
            raise ValueError(f"{path} is {found}, not a {cls.task} model")
        try:
            if not isinstance(values, dict):
                raise ValueError("its settings are missing")
            # A small file must not be able to ask for a large network.
            with element_limit(set(snapshot.tensors.values()), "it describes more than it holds"):
                model = cls._rebuild(cls.settings_type.parse(values), snapshot.metadata)
            finite = [name for name, x in model.network.state_dict().items() if x.isfinite().all()]
            model.network.load_state_dict(snapshot.tensors)
            are_finite = (snapshot.tensors[name].isfinite().all() for name in finite)
            if cls._has_finite_weights and not all(are_finite):
                raise ValueError("some of its weights are not finite")
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is a damaged model: {reason}") from None
        model.network.to(device).eval()
        return model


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
    return Path(path, MODEL) if Path(path).is_dir() else Path(path)
