"""From other frameworks' files, in any order, to a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sampan.core.random import manual_seed
from sampan.data.files import Files, paths_of
from sampan.formats import Snapshot
from sampan.formats.onnx import OnnxNet
from sampan.formats.snapshot import is_snapshot
from sampan.formats.weights.loader import load_weights
from sampan.formats.weights.readers import open_weights
from sampan.tasks.model import TaskModel
from sampan.tasks.network import from_caffe
from sampan.tasks.network.from_weights import described_network, zoo_classifier
from sampan.tasks.network.model import NetworkModel
from sampan.tasks.network.ports import described
from sampan.tasks.network.settings import (
    OF_IMAGES,
    OF_SCALING,
    OF_TRAINING,
    Settings,
    how_to_scale,
    listed,
    still_unknown,
)
from sampan.tasks.settings import CheckedSettings, Names, Table, setting
from sampan.zoo import IMAGE_NETWORKS

_KINDS = {
    ".onnx": "ONNX model",
    ".toml": "network description",
    ".caffemodel": from_caffe.WEIGHTS,
    ".binaryproto": "mean image",
    ".npy": "mean image",
}


@dataclasses.dataclass(frozen=True)
class Fitting(CheckedSettings):
    """What weights that come without a network are loaded into."""

    network: str | None = setting(None, choices=tuple(IMAGE_NETWORKS))
    names: Table | None = None
    transposed: Names | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer, name in (self.names or {}).items():
            if not isinstance(name, str):
                raise ValueError(f"names must give {layer!r} a name in quotes, not {name!r}")


def import_files(files: Files, /, **settings: Any) -> TaskModel[Any] | Snapshot:
    """The model that `files` make together. Weights without a network give a snapshot.

    Keywords are settings of the `network` task, and for such weights `network`, `names` and
    `transposed`.
    """
    own = [field.name for field in dataclasses.fields(Fitting)]
    Settings.require_known(settings, own)
    fitting = Fitting(**{name: x for name, x in settings.items() if name in own})
    chosen = {name: x for name, x in settings.items() if name not in own}
    for name in OF_TRAINING & settings.keys():
        raise ValueError(f"{name} is a setting of training; give it to `sampan train network`")
    kinds = _sorted(files)
    if mean := kinds.pop("mean image", None):
        if chosen.get("mean_image") or not kinds:
            raise ValueError(f"{mean} is taken for a mean image; give one, and a network with it")
        chosen["mean_image"] = mean
    given = Settings.parse(chosen)
    match sorted(kinds):
        case ["ONNX model"] if fitting == Fitting():
            return NetworkModel._from_onnx(kinds["ONNX model"], chosen)
        case names if from_caffe.KINDS.issuperset(names) and fitting == Fitting():
            return from_caffe.caffe_model(kinds, given)
        case ["weights"] if fitting.network:
            return zoo_classifier(
                fitting.network, kinds["weights"], fitting.names, given, fitting.transposed
            )
        case ["weights"] if not mean:
            return _snapshot(kinds["weights"], list(settings))
        case ["network description"] | ["network description", "weights"] if not fitting.network:
            manual_seed(given.seed)
            body = described_network(kinds["network description"])
            if "weights" in kinds:
                load_weights(body, kinds["weights"], fitting.names, transposed=fitting.transposed)
            unknown = still_unknown(OF_SCALING if "weights" in kinds else (), chosen)
            return NetworkModel(given, body, is_trained="weights" in kinds, unknown=unknown)
    parts = [f"{path} ({kind})" for kind, path in kinds.items()]
    parts += [f"{mean} (mean image)"] * bool(mean)
    parts += [f"the setting {name}" for name in own if name in settings]
    raise ValueError(
        f"{' and '.join(parts)} do not make one model; give an .onnx file, or Caffe's files, or "
        "weights with a network's TOML or with the setting network"
    )


def summary(imported: TaskModel[Any] | Snapshot) -> Iterator[str]:
    """Lines that let the user see whether the guesses were right."""
    tensors = imported.tensors if isinstance(imported, Snapshot) else imported.network.state_dict()
    yield f"{len(tensors):,} tensors of {sum(x.numel() for x in tensors.values()):,} numbers"
    if isinstance(imported, Snapshot):
        yield "a snapshot for Snapshot.load; to predict, add a network's TOML or --set network=NAME"
    if not isinstance(imported, NetworkModel):
        return
    yield from (f"input {described(port)}" for port in imported._ports.inputs)
    yield from (f"output {described(imported._ports.value(x))}" for x in imported.network.outputs)
    if rule := imported.network.preparation:
        values = {name: getattr(rule, name) for name in OF_IMAGES if name not in imported._unknown}
        words = [f"{name}={_spelt(x)}" for name, x in values.items() if x is not None]
        less = ", less a mean image" * (imported.network.mean_image is not None)
        yield f"images are read with {' '.join(words)}{less}"
        if imported._unknown:
            yield f"images are refused for now: {how_to_scale(imported._unknown)}"
    if isinstance(imported.body, OnnxNet):
        yield from sorted(set(imported.body.graph.doubts.values()))
    if not imported._is_trained:
        yield "the weights are random until it is trained"


def _spelt(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return listed(value) if isinstance(value, tuple) else str(value)


def _sorted(files: Files) -> dict[str, Path]:
    kinds: dict[str, Path] = {}
    for path in map(Path, paths_of(files)):
        suffix = path.suffix.lower()
        is_text = suffix in (".prototxt", ".pbtxt")
        kind = from_caffe.kind_of_text(path) if is_text else _KINDS.get(suffix, "weights")
        if kinds.setdefault(kind, path) is not path:
            raise ValueError(f"{kinds[kind]} and {path} are both taken for the {kind}; give one")
    return kinds


def _snapshot(path: Path, settings: list[str]) -> Snapshot:
    if settings:
        raise ValueError(
            f"{path} holds only weights, which have no setting {settings[0]}; "
            "add a network's TOML, or name one of the zoo with --set network=NAME"
        )
    if is_snapshot(path):
        raise ValueError(f"{path} is already Sampan's own, and needs no importing")
    weights = open_weights(path)
    return Snapshot(weights.tensors, {"imported_from": weights.format})
