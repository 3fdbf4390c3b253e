"""Training an imported network, further or from scratch."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from sampan.core.random import manual_seed
from sampan.data.files import Files
from sampan.formats.onnx import OnnxNet
from sampan.ir.node import Array
from sampan.optim import SGD, AdamW, Optimizer
from sampan.optim.lr_scheduler import LambdaLR
from sampan.tasks import run
from sampan.tasks.classify_images.inputs import count_through
from sampan.tasks.model import Scores
from sampan.tasks.network import feeding, scoring
from sampan.tasks.network.arrays import Arrays
from sampan.tasks.network.heads import with_new_heads
from sampan.tasks.network.model import NetworkModel
from sampan.tasks.network.objective import AccuracyOfFirst, Objective
from sampan.tasks.network.samples import Part, count_in
from sampan.tasks.network.settings import Settings
from sampan.tasks.stored import identity_in

_EPOCHS, _FEWEST_STEPS = 5, 100
_WARM_UP = 0.1  # of the steps
_BATCH_SIZE = 32
# For new and for trained weights
_RATES = {"adamw": (1e-3, 3e-4), "sgd": (1e-2, 1e-3)}


@run.recipe(NetworkModel)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[NetworkModel, Scores]:
    """Train the `model` that is named on `files`, and leave the run in the directory `out`.

    Keywords override settings, and those override the solver that was imported. Returns the model
    and its scores on `valid`, or without that on a part that is held out.
    """
    model = _starting_model(overrides)
    settings = model.settings
    if not model._sampler.is_batched:
        raise ValueError("training needs a network whose first axis counts the examples")
    learnt, held_out = feeding.read_for_training(model._sampler, files, valid, settings)
    if settings.flip and not model._lesson.flip and isinstance(learnt, Arrays):
        raise ValueError("the setting flip is for images, but these are arrays of the inputs")
    if model._unknown and not isinstance(learnt, Arrays):
        # Training suits the weights to any scaling, so the default one becomes the model's.
        model = model._with(settings, model.body, model.classes, settles=True)
    manual_seed(settings.seed)
    model, objective, size = _fitted_to(model, learnt)
    if resume:
        model = _as_imported_then(model, Path(out))

    # A network with a fixed batch takes several of them for one step.
    fixed, wanted = model._ports.fixed_batch(), settings.batch_size or _BATCH_SIZE
    rows = fixed or min(wanted, count_in(learnt))
    valid_rows = fixed or min(rows, count_in(held_out))
    if min(count_in(learnt), count_in(held_out)) < valid_rows:
        raise ValueError(f"the network takes batches of {fixed}, and there are fewer examples")
    batches, valid_batches = (
        feeding.loader(model._sampler, part, _targets(model, part, size), n, settings, is_training)
        for part, n, is_training in ((learnt, rows, True), (held_out, valid_rows, False))
    )
    solver = model._lesson.solver
    accumulation = max(wanted // rows, 1) * (solver.iter_size if solver else 1)
    steps = run.count_steps(
        settings, math.ceil(len(batches) / accumulation), _EPOCHS, _FEWEST_STEPS
    )

    network = model.network.to(settings.device)
    optimizer, scheduler = _optimizer(model, steps)
    usual_outputs, network.outputs = network.outputs, objective.values
    network.bytes_are_frames = not isinstance(learnt, Arrays)  # a network may take bytes itself
    model._is_trained, model._untrained = True, ()
    weights = sum(x.numel() for group in optimizer.param_groups for x in group.params)
    run.fit(
        model,
        optimizer,
        objective,
        batches,
        valid_batches,
        out=out,
        resume=resume,
        steps=steps,
        summary=f"{count_in(learnt):,} examples to learn from, {count_in(held_out):,} held out; "
        f"{weights:,} weights, by {type(optimizer).__name__} at a rate of {settings.lr:g}",
        data={"training": feeding.fingerprint(learnt), "validation": feeding.fingerprint(held_out)},
        scheduler=scheduler,
        metrics=[AccuracyOfFirst()] * model._meaning.has_classes,
        accumulation=accumulation,
        max_grad_norm=solver.clip_gradients if solver else None,
        compile=getattr(model.body, "can_compile", True),
    )
    network.outputs, network.bytes_are_frames = usual_outputs, network.preparation is not None
    return model, model._score([held_out], model.settings)


def _starting_model(overrides: dict[str, Any]) -> NetworkModel:
    """With every setting of training filled in."""
    named = Settings.parse(overrides).model
    if named is None:
        raise ValueError("name the network to train with --model; `sampan import` makes one")
    earlier = NetworkModel.load(named, "cpu")
    settings, lesson = earlier.settings.continued(overrides), earlier._lesson
    settings = settings.filled(batch_size=lesson.batch_size or _BATCH_SIZE, flip=lesson.flip)
    solver = lesson.solver
    if solver and settings.epochs is None:
        settings = settings.filled(steps=solver.max_iter)
    if solver and solver.random_seed is not None and "seed" not in overrides:
        settings = dataclasses.replace(settings, seed=solver.random_seed)
    if solver and settings.optimizer is None:
        if settings.momentum and solver.type in ("AdaGrad", "RMSProp"):
            raise ValueError(f"the solver's {solver.type} has no momentum; set optimizer too")
        own = {"momentum": solver.momentum, "weight_decay": solver.weight_decay}
        settings = settings.filled(lr=solver.base_lr, **own)
    else:
        kind = settings.optimizer or "adamw"
        lr = _RATES[kind][earlier._is_trained]
        settings = settings.filled(optimizer=kind, lr=lr, momentum=0.9, weight_decay=0)
    return earlier._with(settings, earlier.body, earlier.classes)


def _as_imported_then(model: NetworkModel, out: Path) -> NetworkModel:
    """With the graph that the run began with: another release may import a file otherwise."""
    begun = identity_in(out, model.task)
    is_reimported = Path(model.settings.model or "").suffix.lower() == ".onnx"
    if not is_reimported or begun.get("kind") != "OnnxNet":
        return model
    return model._with(model.settings, OnnxNet.from_config(begun["network"]), model.classes)


def _fitted_to(model: NetworkModel, learnt: Part) -> tuple[NetworkModel, Objective, int]:
    """The model with the data's classes, its loss, and how many numbers its answer has."""
    meaning, answer = model._meaning, _first_answer(model, learnt)
    gives_probabilities = meaning.has_classes and meaning.are_probabilities(answer)
    objective = Objective(meaning, model._ports, model._lesson.losses, gives_probabilities)
    if not meaning.has_classes:
        return model, objective, len(answer)
    known, found = meaning.class_names(len(answer)), scoring.classes_in(learnt)
    if set(found) <= set(known) or count_through(found, known):
        return model, objective, len(answer)
    if len(found) < 2:
        raise ValueError(f"every example has the label {found[0]!r}; there must be two classes")
    model = _with_classes(model, objective, len(answer), found)
    with contextlib.suppress(ValueError):
        if len(_first_answer(model, learnt)) == len(found):
            return model, objective, len(found)
    raise ValueError(
        f"the data has {len(found):,} new classes, such as {found[0]!r}, and this network's last "
        f"layer cannot be replaced; label it with the old {len(known):,}, such as {known[0]!r}"
    )


def _first_answer(model: NetworkModel, part: Part) -> Array:
    (sample,) = model._sampler.samples_in(feeding.rows(part, np.arange(1)))
    return model._runner.alone(sample, eagerly=True)[model._meaning.output].ravel()


def _with_classes(
    model: NetworkModel, objective: Objective, old: int, classes: list[str]
) -> NetworkModel:
    """A head that has learnt other classes, or has another size, is replaced."""
    if len(classes) == old and not model._is_trained:
        return model._with(model.settings, model.body, classes)
    body = with_new_heads(model.body, objective.scoring_classes(), old, len(classes))
    print(f"the last layer starts afresh, for {len(classes):,} classes", file=sys.stderr)
    return model._with(model.settings, body, classes)


def _targets(model: NetworkModel, part: Part, size: int) -> Array:
    if model._meaning.has_classes:
        return scoring.class_numbers(part, model._meaning.class_names(size))
    return scoring.targets(part, size)


def _optimizer(model: NetworkModel, steps: int) -> tuple[Optimizer, LambdaLR]:
    """The solver's, unless the settings name another. A layer's multipliers hold for either."""
    settings, lesson = model.settings, model._lesson
    lr, momentum, decay = settings.lr or 0.0, settings.momentum or 0.0, settings.weight_decay or 0.0
    groups: dict[tuple[float, float], list[Any]] = {}
    for name, parameter in model.body.named_parameters():
        multipliers = lesson.multipliers.get(name, (1.0, 1.0))
        groups.setdefault(multipliers, []).append(parameter.requires_grad_(multipliers[0] > 0))
    if not any(rate for rate, _ in groups):
        raise ValueError("the network has no weights to learn")
    if lesson.solver and settings.optimizer is None:
        solver = dataclasses.replace(
            lesson.solver, max_iter=steps, base_lr=lr, momentum=momentum, weight_decay=decay
        )
        optimizer = solver.optimizer(model.body, lesson.multipliers)
        return optimizer, solver.scheduler(optimizer)
    listed = [
        {"params": params, "lr": lr * rate, "weight_decay": decay * share}
        for (rate, share), params in groups.items()
    ]
    is_sgd = settings.optimizer == "sgd"
    optimizer = SGD(listed, momentum=momentum) if is_sgd else AdamW(listed, betas=(momentum, 0.999))
    return optimizer, LambdaLR(optimizer, run.rise_and_fall(steps, _WARM_UP))
