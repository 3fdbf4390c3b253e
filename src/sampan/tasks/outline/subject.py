"""What a path holds: a model, a config, another system's network, or only tensors."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sampan.core.tensor import Tensor
from sampan.data.config import read_config
from sampan.formats.snapshot import FORMAT_VERSION, Snapshot, is_snapshot
from sampan.formats.weights.readers import open_weights
from sampan.nn.net.interface import GraphNet
from sampan.nn.parameter import uninitialized
from sampan.tasks import distribution, registry, run
from sampan.tasks.custom.networks import Weights
from sampan.tasks.job import Job, is_config
from sampan.tasks.model import TaskModel, is_published, model_file
from sampan.tasks.network.from_weights import described_network
from sampan.tasks.network.importing import import_files
from sampan.tasks.outline import described, recorded
from sampan.tasks.outline.layers import Outline
from sampan.training.directory import MODEL, SETTINGS

_IMPORTED = {".onnx": "ONNX", ".prototxt": "Caffe", ".caffemodel": "Caffe"}


@dataclasses.dataclass
class Subject:
    """It has an outline, or else tensors."""

    facts: dict[str, Any]  # its "format", and perhaps its "format_version" and "task"
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    outline: Outline | None = None
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def open_subject(path: Path, settings: Mapping[str, Any]) -> Subject:
    """`settings` are for a training config, or for the importer."""
    if is_config(path.name) and not _is_description(read_config(path)):
        return _of_config(path, settings)
    if kind := _IMPORTED.get(path.suffix.lower()):
        with uninitialized():
            imported = import_files([path], **settings)
        assert isinstance(imported, TaskModel)
        return _of_model(imported, {"format": kind})
    if settings:
        raise ValueError(f"--set is for a training config or a file to import, unlike {path}")
    if is_config(path.name):
        return _of_description(path)
    if is_published(path) and not path.is_file():
        return _of_model(registry.load(path, "cpu"), {"format": "published model"})
    if is_snapshot(path) or any((path / name).exists() for name in (MODEL, SETTINGS)):
        return _of_snapshot(model_file(path))
    weights = open_weights(path)
    return Subject({"format": weights.format}, tensors=weights.tensors)


def _of_snapshot(path: Path) -> Subject:
    snapshot = Snapshot.load(path)
    task, facts = snapshot.metadata.get("task"), {"format_version": FORMAT_VERSION}
    if isinstance(task, str) and task in registry.TASKS:
        model = registry._model_class(task)._from_snapshot(snapshot, path, "cpu")
        return _of_model(model, {"format": "Sampan model", **facts})
    kind = "checkpoint" if "checkpoint_version" in snapshot.metadata else "snapshot"
    return Subject({"format": f"Sampan {kind}", **facts}, tensors=snapshot.tensors)


def _is_description(values: Mapping[str, Any]) -> bool:
    """Whether a TOML file says all about its network, and names no data to train it on."""
    match values.get("network", values):
        case {"layers": list()} if "network" not in values:  # a task's `layers` is a number
            return True
        case {"layers": _, "inputs": _}:
            return "data" not in values
    return False


def _of_config(path: Path, overrides: Mapping[str, Any]) -> Subject:
    job = Job.read(path).with_settings(overrides)
    if not job.data:
        raise ValueError(
            f'{path} names no data, on which the sizes of its network depend; add data = "FILE"'
        )
    # How and where it would train does not change the network.
    apart = {x: job.settings[x] for x in job.settings if x in distribution.NAMES or x == "device"}
    settings = {x: job.settings[x] for x in job.settings if x not in apart} | {"device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        rehearsal = dataclasses.replace(job, settings=settings, out=Path(out), resume=False)
        subject = _of_model(run.untrained(rehearsal.run), {"format": "training config"})
    subject.settings |= {"device": "auto", **apart}
    return subject


def _of_description(path: Path) -> Subject:
    with uninitialized():
        net = described_network(path)
    return Subject({"format": "FeedForwardNet"}, outline=described.of_net(net))


def _of_model(model: TaskModel[Any], facts: dict[str, Any]) -> Subject:
    subject = Subject(facts | {"task": model.task}, dataclasses.asdict(model.settings))
    network = getattr(model, "body", model.network)
    if isinstance(network, Weights):  # a network in Python, whose code a model file never runs
        subject.tensors = network.state_dict()
    elif isinstance(network, GraphNet):
        subject.outline = described.of_net(network)
    else:
        subject.outline = recorded.of_example(model._example())
    return subject
