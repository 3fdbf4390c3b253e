"""From other frameworks' files, in any order, to a model.

They are an ONNX file; or Caffe's definitions for use and for training, weights, solver and mean; or
weights without a network, and the network that the user names.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sampan.core.random import manual_seed
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.config import read_config
from sampan.data.files import Files, paths_of
from sampan.formats import Snapshot, caffe
from sampan.formats.caffe.files import MAX_TEXT_BYTES, find_inside
from sampan.formats.onnx import OnnxNet
from sampan.formats.snapshot import is_snapshot
from sampan.formats.weights.loader import load_weights
from sampan.formats.weights.readers import open_weights, read_weights
from sampan.nn import FeedForwardNet
from sampan.nn.net.interface import Port
from sampan.nn.parameter import uninitialized
from sampan.tasks import bodies, classify_images
from sampan.tasks.bodies import described
from sampan.tasks.classify_images.network import Normalised
from sampan.tasks.model_files import format_of
from sampan.tasks.network.model import NetworkModel, from_onnx
from sampan.tasks.network.prepared import image_input
from sampan.tasks.network.settings import (
    OF_IMAGES,
    OF_MEAN,
    OF_SCALING,
    OF_TRAINING,
    Settings,
    Source,
    TrainingConfig,
    how_to_scale,
    listed,
    read_labels,
    read_mean_image,
    still_unknown,
)
from sampan.tasks.settings import CheckedSettings, Names, Table, setting
from sampan.tasks.task import TaskModel
from sampan.untrusted import within
from sampan.zoo import IMAGE_NETWORKS, ImageNetwork, Preprocessing, image_network
from sampan.zoo.images import published

# What a file is taken for
DEPLOYED, TRAINING, SOLVER = "Caffe definition", "Caffe definition for training", "Caffe solver"
WEIGHTS = "Caffe weights"
_OF_CAFFE = frozenset({DEPLOYED, TRAINING, SOLVER, WEIGHTS})
_KINDS = {"ONNX": "ONNX model", "TOML": "network description", "Caffe weights": WEIGHTS}
_MEAN_IMAGES = (".binaryproto", ".npy")

_COMMENT = re.compile(r"#.*")
_OF_SOLVER = re.compile(r"\b(base_lr|lr_policy|max_iter)\s*:")
_LOSS_LAYER = re.compile(r"""\btype\s*:\s*["']?\w{0,40}(Loss|_LOSS)\b""")


@dataclasses.dataclass(frozen=True)
class Fitting(CheckedSettings):
    """What weights that come without a network are loaded into."""

    network: str | None = setting(None, choices=tuple(IMAGE_NETWORKS))
    names: Table | None = None  # type: ignore[assignment]  # it hides `CheckedSettings.names`
    transposed: Names | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer, name in (self.names or {}).items():
            if not isinstance(name, str):
                raise ValueError(f"names must give {layer!r} a name in quotes, not {name!r}")


def import_files(files: Files, /, **settings: Any) -> TaskModel[Any, Any] | Snapshot:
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
            return from_onnx(NetworkModel, kinds["ONNX model"], chosen)
        case names if _OF_CAFFE.issuperset(names) and fitting == Fitting():
            return _caffe_model(kinds, given)
        case ["weights"] if fitting.network:
            return _zoo_classifier(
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
            return NetworkModel(given, body, source=Source("weights" in kinds, unknown=unknown))
    parts = [f"{path} ({kind})" for kind, path in kinds.items()]
    parts += [f"{mean} (mean image)"] * bool(mean)
    parts += [f"the setting {name}" for name in own if name in settings]
    raise ValueError(
        f"{' and '.join(parts)} do not make one model; give an .onnx file, or Caffe's files, or "
        "weights with a network's TOML or with the setting network"
    )


def summary(imported: TaskModel[Any, Any] | Snapshot) -> Iterator[str]:
    """Lines that let the user see whether the guesses were right."""
    tensors = imported.tensors if isinstance(imported, Snapshot) else imported.network.state_dict()
    yield f"{len(tensors):,} tensors of {sum(x.numel() for x in tensors.values()):,} numbers"
    if isinstance(imported, Snapshot):
        yield "a snapshot for Snapshot.load; to predict, add a network's TOML or --set network=NAME"
    if not isinstance(imported, NetworkModel):
        return
    yield from (f"input {described(port)}" for port in imported.ports.inputs)
    yield from (f"output {described(imported.ports.value(x))}" for x in imported.network.outputs)
    if rule := imported.network.preparation:
        unknown = imported.source.unknown
        values = {name: getattr(rule, name) for name in OF_IMAGES if name not in unknown}
        words = [f"{name}={_spelt(x)}" for name, x in values.items() if x is not None]
        less = ", less a mean image" * (imported.network.mean_image is not None)
        yield f"images are read with {' '.join(words)}{less}"
        if unknown:
            yield f"images are refused for now: {how_to_scale(unknown)}"
    if isinstance(imported.body, OnnxNet):
        yield from sorted(set(imported.body.graph.doubts.values()))
    if not imported.source.is_trained:
        yield "the weights are random until it is trained"


def described_network(path: Path) -> FeedForwardNet:
    """From a TOML file of a FeedForwardNet's arguments, or a config with those as [network]."""
    values = read_config(path)
    description = values.get("network", values)
    if not isinstance(description, dict) or not {"inputs", "layers"} <= description.keys():
        raise ValueError(f"{path} must describe a FeedForwardNet, with its inputs and its layers")
    with within(path):
        return bodies.within_weight_limit(lambda: bodies.from_description(description))


def _spelt(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return listed(value) if isinstance(value, tuple) else str(value)


def _sorted(files: Files) -> dict[str, Path]:
    kinds: dict[str, Path] = {}
    for path in map(Path, paths_of(files)):
        if kinds.setdefault(kind := _kind_of(path), path) is not path:
            raise ValueError(f"{kinds[kind]} and {path} are both taken for the {kind}; give one")
    return kinds


def _kind_of(path: Path) -> str:
    if path.suffix.lower() in _MEAN_IMAGES:
        return "mean image"
    if (found := format_of(path)) != "Caffe text":
        return _KINDS.get(found, "weights")
    with path.open("rb") as file:
        text = _COMMENT.sub("", file.read(MAX_TEXT_BYTES).decode(errors="replace"))
    return SOLVER if _OF_SOLVER.search(text) else TRAINING if _LOSS_LAYER.search(text) else DEPLOYED


# Caffe's files


def _caffe_model(files: Mapping[str, Path], given: Settings) -> NetworkModel:
    """The network is the deployed one if there is one. That for training says how to feed it."""
    solver = caffe.read_solver(files[SOLVER]) if SOLVER in files else None
    deployed, training, weights = files.get(DEPLOYED), files.get(TRAINING), files.get(WEIGHTS)
    options: dict[str, Any] = {"phase": "train"}
    if solver:
        options |= {"level": solver.level, "stages": solver.stages}
        training = training or _named_by(solver, solver.net, is_needed=not (deployed or weights))
        weights = weights or _named_by(solver, solver.weights, is_needed=True)

    manual_seed(given.seed)
    if training and not deployed:
        model = trainable = _read(training, weights, given, **options)
    elif definition := deployed or weights:
        model = trainable = _read(definition, weights if deployed else None, given)
        if training:
            trainable = caffe.read_model(training, input_shape=_input_shape(model), **options)
            _take_fresh_weights(model, trainable, training)
    else:
        raise ValueError(f"{files[SOLVER]} names no net; import it together with a definition")
    if weights and model.untrained:
        names = ", ".join(map(repr, model.untrained))
        warnings.warn(f"{weights} has no weights for {names}, which start afresh", stacklevel=2)

    transform = trainable.transform
    if transform is None and deployed and weights:
        with contextlib.suppress(ValueError):  # it often holds the definition that trained it
            transform = caffe.read_model(weights, input_shape=_input_shape(model)).transform
    unknown: tuple[str, ...] = OF_SCALING if weights and transform is None else ()
    transform = transform or caffe.Transform()
    config = _training_config(model, trainable, solver)
    if len(config.losses) > 1 and model is trainable:  # the others belong to auxiliary heads
        main = max(reversed(config.losses), key=lambda loss: loss.weight)
        if main.type == "SoftmaxWithLoss":
            given = given.filled(output=main.inputs[0])
    mean = None if transform.mean_image is None or given.mean else tensor(transform.mean_image)
    if transform.mean_file and mean is None:
        unknown = OF_MEAN
    untrained = model.untrained if weights else ()
    source = Source(bool(weights), untrained, still_unknown(unknown, vars(given)), config)
    return NetworkModel(_for_images(given, model, transform), model.net, None, mean, source)


def _named_by(solver: caffe.Solver, reference: str | None, is_needed: bool) -> Path | None:
    found = find_inside(solver.path.parent, reference) if reference else None
    if reference and not found:
        fault = f"{solver.path} names {reference!r}, which is not inside its folder"
        if is_needed:
            raise ValueError(f"{fault}; import that file too")
        warnings.warn(f"{fault}, so what that says of the data is not known", stacklevel=3)
    return found


def _read(definition: Path, weights: Path | None, given: Settings, **options: Any) -> caffe.Model:
    """A data layer leaves the images' shape to its database, so the settings may have to say it."""
    try:
        return caffe.read_model(definition, weights, **options)
    except ValueError as error:
        fault, lacks_shape, _ = str(error).partition("give input_shape=")
        if not lacks_shape:
            raise
    if given.size and given.colour:
        shape = 1 if given.colour == "grey" else 3, int(given.size[0]), int(given.size[-1])
        return caffe.read_model(definition, weights, input_shape=shape, **options)
    if given.mean_image:
        whole = read_mean_image(given.mean_image).shape
        return caffe.read_model(definition, weights, input_shape=whole, **options)
    raise ValueError(
        f"{fault}import it together with the deployed definition, or add, for example, "
        "--set size=28 --set colour=grey"
    )


def _input_shape(model: caffe.Model) -> Any:
    """A single input may have another name in another definition."""
    shapes = list(model.input_shapes.values())
    return shapes[0] if len(shapes) == 1 else model.input_shapes


def _take_fresh_weights(model: caffe.Model, trainable: caffe.Model, training: Path) -> None:
    """Deployed definitions often leave out the fillers."""
    own, fresh = model.net.state_dict(), {}
    for name, x in trainable.net.state_dict().items():
        if name in own and own[name].shape != x.shape:
            raise ValueError(
                f"{training} defines another network than the deployed one: its {name} is "
                f"{x.shape}, not {own[name].shape}"
            )
        if name in own and name.rpartition(".")[0] in model.untrained:
            fresh[name] = x
    model.net.load_state_dict(fresh, strict=False)


def _training_config(
    model: caffe.Model, trainable: caffe.Model, solver: caffe.Solver | None
) -> TrainingConfig:
    """Of the losses, those on values that the network has."""
    losses = tuple(loss for loss in trainable.losses if loss.inputs[0] in model.net.shapes())
    if left_out := [loss.name for loss in trainable.losses if loss not in losses]:
        warnings.warn(
            f"the deployed network lacks what {', '.join(map(repr, left_out))} would read; "
            "to train with every loss, import the definition for training alone",
            stacklevel=3,
        )
    multipliers = {
        name: trainable.multipliers.get(name, x) for name, x in model.multipliers.items()
    }
    batch_size = trainable.batch_size if trainable.losses else None
    flip = bool(trainable.transform and trainable.transform.mirror)
    return TrainingConfig(solver, losses, multipliers, batch_size, flip)


def _for_images(given: Settings, model: caffe.Model, transform: caffe.Transform) -> Settings:
    """Caffe reads BGR, stretches, and subtracts its mean before it scales."""
    shape, *others = model.input_shapes.values()
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    if others or not (is_image or given.size):
        return given
    settings = given.filled(scale=transform.scale)
    assert settings.scale is not None
    if not given.mean_image:
        settings = settings.filled(mean=[x * settings.scale for x in transform.mean_values] or None)
    if not is_image:
        return settings
    settings = settings.filled(size=shape[1:], colour="grey" if shape[0] == 1 else "bgr")
    stored: tuple[int, ...] | None = transform.resize  # the size of the images in its database
    if given.mean_image:
        stored = stored or read_mean_image(given.mean_image).shape[1:]
    elif transform.mean_image is not None:
        stored = stored or transform.mean_image.shape[1:]
    if stored and not (given.size or given.resize) and min(stored) > max(shape[1:]):
        return dataclasses.replace(settings, resize=min(stored), crop=given.crop or "whole")
    return settings


# Weights without a network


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


def _zoo_classifier(
    architecture: str,
    path: Path,
    names: Mapping[str, str] | None,
    given: Settings,
    transposed: Collection[str] | None = None,
) -> classify_images.ImageClassifier:
    """A model of the task that knows these networks best."""
    rule = _preprocessing(architecture, given)
    labels = read_labels(given.labels, given.encoding) if given.labels else None
    weights = published.in_our_names(read_weights(path))
    with uninitialized():
        body = image_network(architecture, None, len(rule.mean), rule.size)
        body.replace_head(_head_size(body, weights) or len(labels or ()) or body.num_classes)
    if names or transposed is not None or published.misfits(weights, body):
        load_weights(body, path, names, transposed=transposed)
    else:  # as torchvision or timm published them, whose names differ a little
        body.load_state_dict(weights, strict=False)
    classes = labels or published.made_distinct(published.class_names({}, body.num_classes))
    if len(classes) != body.num_classes:
        raise ValueError(
            f"there are {len(classes):,} labels, but {path} has {body.num_classes:,} classes"
        )
    is_whole = (given.crop or ("whole" if rule.crop_share == 1 else "centre")) == "whole"
    settings = classify_images.Settings(
        model=architecture,
        size=rule.size,
        grey=len(rule.mean) == 1,
        crop="whole" if is_whole else "centre",
        flip=len(rule.mean) == 3,
        top_k=given.top_k,
    )
    return classify_images.ImageClassifier(settings, architecture, Normalised(body, rule), classes)


def _head_size(body: ImageNetwork, weights: Mapping[str, Tensor]) -> int | None:
    heads = (x for name, x in weights.items() if f".{name}".endswith(f".{body.head_name}.bias"))
    return next((x.numel() for x in heads), None)


def _preprocessing(architecture: str, given: Settings) -> Preprocessing:
    """That of the architecture's published weights, wherever `given` leaves it open."""
    entry = IMAGE_NETWORKS[architecture]
    taken = ("size", "resize", "crop", "interpolation", "colour", "scale", "mean", "std", "labels")
    for name, value in dataclasses.asdict(given).items():
        if name not in (*taken, "top_k", "encoding") and value != getattr(Settings, name):
            raise ValueError(f"a network from the zoo takes {', '.join(taken)}, but not {name}")
    if (
        given.colour == "bgr"
        or len(set(given.size or ())) > 1
        or (given.resize and given.crop == "whole")
    ):
        raise ValueError("a network from the zoo takes whole or centred squares, in grey or rgb")
    usual = entry.preprocessing or Preprocessing(entry.size, 1, mean=(0,), std=(1,))
    channels = entry.channels if given.colour is None else 1 if given.colour == "grey" else 3
    defaults: dict[str, Any] = {"size": (usual.size,), "interpolation": usual.interpolation}
    if given.scale is None and channels == 3:
        defaults |= {"mean": usual.mean, "std": usual.std}
    port = Port("images", np.dtype("float32"), ("batch", channels, None, None))
    rule = image_input(given.filled(**defaults), [port])
    assert rule is not None
    assert rule.size is not None
    mean, std = (np.broadcast_to(x, channels) / (255 * rule.scale) for x in (rule.mean, rule.std))
    # Half a pixel more, so that the short side is not rounded down
    share = min(rule.size[0] / (rule.resize + 0.5), 1) if rule.resize else usual.crop_share
    return Preprocessing(
        rule.size[0], share, rule.interpolation, (*mean.tolist(),), (*std.tolist(),)
    )
