"""One model from Caffe's files: definitions for use and for training, weights, solver and mean."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sampan.core.random import manual_seed
from sampan.core.tensor.creation import tensor
from sampan.formats import caffe
from sampan.formats.caffe.files import MAX_TEXT_BYTES, find_inside
from sampan.tasks.network.lesson import Lesson
from sampan.tasks.network.model import NetworkModel
from sampan.tasks.network.settings import OF_MEAN, OF_SCALING, Settings, still_unknown
from sampan.tasks.network.side_files import read_mean_image

DEPLOYED, TRAINING, SOLVER = "Caffe definition", "Caffe definition for training", "Caffe solver"
WEIGHTS = "Caffe weights"
KINDS = frozenset({DEPLOYED, TRAINING, SOLVER, WEIGHTS})

_COMMENT = re.compile(r"#.*")
_OF_SOLVER = re.compile(r"\b(base_lr|lr_policy|max_iter)\s*:")
_LOSS_LAYER = re.compile(r"""\btype\s*:\s*["']?\w{0,40}(Loss|_LOSS)\b""")


def kind_of_text(path: Path) -> str:
    with path.open("rb") as file:
        text = _COMMENT.sub("", file.read(MAX_TEXT_BYTES).decode(errors="replace"))
    return SOLVER if _OF_SOLVER.search(text) else TRAINING if _LOSS_LAYER.search(text) else DEPLOYED


def caffe_model(files: Mapping[str, Path], given: Settings) -> NetworkModel:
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
        model = teacher = _read(training, weights, given, **options)
    elif definition := deployed or weights:
        model = teacher = _read(definition, weights if deployed else None, given)
        if training:
            teacher = caffe.read_model(training, input_shape=_input_shape(model), **options)
            _take_fresh_weights(model, teacher, training)
    else:
        raise ValueError(f"{files[SOLVER]} names no net; import it together with a definition")
    if weights and model.untrained:
        names = ", ".join(map(repr, model.untrained))
        warnings.warn(f"{weights} has no weights for {names}, which start afresh", stacklevel=2)

    transform = teacher.transform
    if transform is None and deployed and weights:
        with contextlib.suppress(ValueError):  # it often holds the definition that trained it
            transform = caffe.read_model(weights, input_shape=_input_shape(model)).transform
    unknown: tuple[str, ...] = OF_SCALING if weights and transform is None else ()
    transform = transform or caffe.Transform()
    lesson = _lesson(model, teacher, solver)
    if len(lesson.losses) > 1 and model is teacher:  # the others belong to auxiliary heads
        main = max(reversed(lesson.losses), key=lambda loss: loss.weight)
        if main.type == "SoftmaxWithLoss":
            given = given.filled(output=main.inputs[0])
    mean = None if transform.mean_image is None or given.mean else tensor(transform.mean_image)
    if transform.mean_file and mean is None:
        unknown = OF_MEAN
    return NetworkModel(
        _for_images(given, model, transform),
        model.net,
        None,
        mean,
        is_trained=bool(weights),
        untrained=model.untrained if weights else (),
        lesson=lesson,
        unknown=still_unknown(unknown, vars(given)),
    )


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


def _take_fresh_weights(model: caffe.Model, teacher: caffe.Model, training: Path) -> None:
    """Deployed definitions often leave out the fillers."""
    own, fresh = model.net.state_dict(), {}
    for name, x in teacher.net.state_dict().items():
        if name in own and own[name].shape != x.shape:
            raise ValueError(
                f"{training} defines another network than the deployed one: its {name} is "
                f"{x.shape}, not {own[name].shape}"
            )
        if name in own and name.rpartition(".")[0] in model.untrained:
            fresh[name] = x
    model.net.load_state_dict(fresh, strict=False)


def _lesson(model: caffe.Model, teacher: caffe.Model, solver: caffe.Solver | None) -> Lesson:
    """Of the losses, those on values that the network has."""
    losses = tuple(loss for loss in teacher.losses if loss.inputs[0] in model.net.shapes())
    if left_out := [loss.name for loss in teacher.losses if loss not in losses]:
        warnings.warn(
            f"the deployed network lacks what {', '.join(map(repr, left_out))} would read; "
            "to train with every loss, import the definition for training alone",
            stacklevel=3,
        )
    multipliers = {name: teacher.multipliers.get(name, x) for name, x in model.multipliers.items()}
    batch_size = teacher.batch_size if teacher.losses else None
    flip = bool(teacher.transform and teacher.transform.mirror)
    return Lesson(solver, losses, multipliers, batch_size, flip)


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
