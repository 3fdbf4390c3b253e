"""What is to be shown: a model, a config, another system's network, or only tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sampan.core.tensor import Tensor
from sampan.data.config import read_config
from sampan.formats.snapshot import FORMAT_VERSION, Snapshot
from sampan.formats.weights.readers import open_weights
from sampan.inspection.outline import Outline, of_example, of_net
from sampan.nn.net.interface import GraphNet
from sampan.nn.parameter import uninitialized
from sampan.tasks import registry
from sampan.tasks.bodies import Weights
from sampan.tasks.job import Job
from sampan.tasks.model_files import format_of, model_file
from sampan.tasks.network.importing import described_network, import_files
from sampan.tasks.settings import Distribution
from sampan.tasks.task import TaskModel


@dataclasses.dataclass
class Subject:
    """It has an outline, or else tensors."""

    facts: dict[str, Any]  # its "format", and perhaps its "format_version" and "task"
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    outline: Outline | None = None
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def open_subject(path: Path, settings: Mapping[str, Any]) -> Subject:
    """`settings` are for a training config, or for the importer."""
    match found := format_of(path):
        case "TOML" if not _is_description(read_config(path)):
            return _of_config(path, settings)
        case "ONNX" | "Caffe text" | "Caffe weights":
            with uninitialized():
                imported = import_files([path], **settings)
            assert isinstance(imported, TaskModel)
            return _of_model(imported, {"format": "ONNX" if found == "ONNX" else "Caffe"})
        case _ if settings:
            raise ValueError(f"--set is for a training config or a file to import, unlike {path}")
        case "TOML":
            with uninitialized():
                net = described_network(path)
            return Subject({"format": "FeedForwardNet"}, outline=of_net(net))
        case "published":
            return _of_model(registry.load(path, "cpu"), {"format": "published model"})
        case "Sampan":
            return _of_snapshot(model_file(path))
    weights = open_weights(path)
    return Subject({"format": weights.format}, tensors=weights.tensors)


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
    subject = _of_model(job.untrained(), {"format": "training config"})
    subject.settings |= {"device": job.settings.get("device", "auto")} | Distribution.among(
        job.settings
    )
    return subject


def _of_snapshot(path: Path) -> Subject:
    snapshot = Snapshot.load(path)
    task, facts = snapshot.metadata.get("task"), {"format_version": FORMAT_VERSION}
    if isinstance(task, str) and (kind := registry.find_task(task)):
        model = kind.from_snapshot(snapshot, path, "cpu")
        return _of_model(model, {"format": "Sampan model", **facts})
    name = "checkpoint" if "checkpoint_version" in snapshot.metadata else "snapshot"
    return Subject({"format": f"Sampan {name}", **facts}, tensors=snapshot.tensors)


def _of_model(model: TaskModel[Any, Any], facts: dict[str, Any]) -> Subject:
    subject = Subject(facts | {"task": model.task}, dataclasses.asdict(model.settings))
    network = getattr(model, "body", model.network)
    if isinstance(network, Weights):  # a network in Python, whose code a model file never runs
        subject.tensors = network.state_dict()
    elif isinstance(network, GraphNet):
        subject.outline = of_net(network)
    else:
        subject.outline = of_example(model.example())
    return subject
