"""What the models of all tasks have in common: one file, and the ways to use it."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from sampan.core.device import Device
from sampan.core.jit.compile import repeatable
from sampan.core.tensor.creation import element_limit
from sampan.data.files import Files
from sampan.formats import Snapshot
from sampan.formats.pretrained import Pretrained
from sampan.formats.snapshot import is_snapshot
from sampan.nn import Module
from sampan.nn.parameter import uninitialized
from sampan.tasks import local_paths
from sampan.tasks.example import Example
from sampan.tasks.predictions import Predictions
from sampan.tasks.settings import TaskSettings
from sampan.tasks.stored import MODEL_VERSION, upgraded
from sampan.training.directory import BEST, MODEL, SETTINGS, checkpoints

S = TypeVar("S", bound=TaskSettings)

# Numbers by name. A value may also be a table, as {row: {column: number}}.
Scores: TypeAlias = dict[str, Any]
Answer: TypeAlias = dict[str, Any]  # for one example: JSON values by name


class TaskModel(ABC, Generic[S]):
    """A network with all that it needs to read its inputs and name its outputs.

    Models come from a task's `train` and from `load`; their constructors are private. `network` is
    an ordinary module, and `settings` has the run's settings as attributes. Keywords of `evaluate`,
    `predict` and `predict_files` override those that are about use, such as the columns to read.
    """

    task: ClassVar[str]
    _settings_type: ClassVar[type[Any]]
    _has_finite_weights: ClassVar[bool] = True  # a foreign graph's masks need not be
    _takes_columns: ClassVar[bool] = False  # whether `predict` takes all examples as one dict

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
    def _predict(self, examples: Any, settings: S) -> list[Answer]: ...

    @abstractmethod
    def _predict_files(self, files: Files, settings: S) -> Predictions: ...

    @repeatable()
    def evaluate(self, files: Files, /, **overrides: Any) -> Scores:
        """The task's scores by name, on files like those that it learns from."""
        return self._evaluate(files, self.settings.for_use(overrides))

    @repeatable()
    def predict(self, examples: Iterable[Any], **overrides: Any) -> list[Answer]:
        """A dict of JSON values for each example, in order. The task's class says what both are."""
        require_several(examples)
        is_table = isinstance(examples, Mapping) or hasattr(examples, "columns")
        if is_table and not self._takes_columns:  # iterating it would give the columns' names
            raise TypeError(
                "expected a list of examples, not a dict or a data frame; give one of its columns, "
                "or if it is a single example, put it in brackets"
            )
        return self._predict(examples, self.settings.for_use(overrides))

    @repeatable()
    def predict_files(self, files: Files, /, **overrides: Any) -> Predictions:
        """One prediction for each example, in order. The files need no labels."""
        return self._predict_files(files, self.settings.for_use(overrides))

    def save(self, path: str | Path) -> None:
        """Write the one safetensors file that `load` needs."""
        Snapshot(self.network.state_dict(), self._metadata()).save(path)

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
        return self._metadata()

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> Self:
        """Read a model file, or the one in a run's directory."""
        path = model_file(path)
        return cls._from_snapshot(Snapshot.load(path), path, device)

    def _metadata(self) -> dict[str, Any]:
        """All that is stored beside the weights, in a model file, a checkpoint or an export."""
        head = {"task": self.task, "model_version": MODEL_VERSION}
        settings = self.settings.as_stored()
        return local_paths.concealed({**head, "settings": settings, **self._describe()})

    @classmethod
    @repeatable()
    def _from_snapshot(cls, snapshot: Snapshot, path: Path, device: str | Device) -> Self:
        if (task := snapshot.metadata.get("task")) != cls.task:
            found = f"a {task} model" if task else "a snapshot of no task"
            raise ValueError(f"{path} is {found}, not a {cls.task} model")
        metadata = upgraded(snapshot.metadata, cls._settings_type, path)
        try:
            if not isinstance(values := metadata.get("settings"), dict):
                raise ValueError("its settings are missing")
            values = local_paths.restored(values, path.parent)
            # A small file must not be able to ask for a large network.
            limit = element_limit(set(snapshot.tensors.values()), "it describes more than it holds")
            with limit, uninitialized():
                model = cls._rebuild(cls._settings_type.parse(values), metadata)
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


def require_several(examples: object) -> None:
    """A single text or file can be iterated too, and would be taken apart."""
    is_one = isinstance(examples, str | bytes | os.PathLike) or hasattr(examples, "read")
    if is_one or not (hasattr(examples, "__iter__") or hasattr(examples, "__getitem__")):
        raise TypeError("expected a list of examples; put a single one in brackets")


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
        return path
    if (path / MODEL).exists():
        return path / MODEL
    cures = [f"use {path / BEST}, the best model so far"] if (path / BEST).exists() else []
    cures += ["finish the run with --resume"] if checkpoints(path) else []
    cure = ", or ".join(cures) or "name the directory that `sampan train` had as --out"
    raise FileNotFoundError(f"{path} has no {MODEL}; {cure}")
