"""From labelled images to a trained classifier."""

from __future__ import annotations

import dataclasses
import os
import shlex
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from sampan import nn
from sampan.core.random import manual_seed
from sampan.data import ImageLoader, Images
from sampan.data.files import Files, paths_of
from sampan.data.images.transforms import Transform
from sampan.metrics import Accuracy
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.optim import SGD, AdamW, Optimizer
from sampan.optim.lr_scheduler import LambdaLR
from sampan.tasks import run
from sampan.tasks.classify_images import defaults, starting
from sampan.tasks.classify_images.confusion import ConfusionPicture
from sampan.tasks.classify_images.defaults import Survey
from sampan.tasks.classify_images.inputs import true_labels
from sampan.tasks.classify_images.model import ImageClassifier
from sampan.tasks.images import decoding, read_for_training
from sampan.tasks.model import Scores

_WARM_UP = 0.2  # of the steps
_HEAD_HASTE = 10  # a trained network's head learns at this many times the body's rate
_RECOMMENDED = "timm/resnet18.a1_in1k"


@run.recipe(ImageClassifier)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[ImageClassifier, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on a part of each class that is
    held out. With `resume`, a run that `out` holds is carried on.
    """
    given, source = starting.settings_and_source(overrides)
    given.refuse("layer", "is for predict")
    if given.confusion and Path(given.confusion).parent == Path(out):
        Path(out).mkdir(parents=True, exist_ok=True)
    picture = ConfusionPicture(given.confusion) if given.confusion else None
    learnt, held_out = read_for_training(files, valid, given, labelled=True)
    with decoding():
        survey = Survey.of(learnt)
        if given.flip is None and not survey.may_be_writing:
            given = given.filled(flip=not defaults.mirror_changes_class(learnt))
    manual_seed(given.seed)
    if source:
        model = starting.adapted_model(given, survey, learnt.classes, source)
    else:
        model = starting.new_model(given, survey, learnt.classes)
    if len(model.classes) < 2:
        raise ValueError(
            f"every image has the label {model.classes[0]!r}; a classifier needs two classes, "
            "so name the folder that holds a subfolder for each"
        )
    if not source and not survey.are_small and survey.images < defaults.MANY:
        _recommend_fine_tuning(files, out, survey.images)

    is_new, settings = source is None, model.settings
    batches, valid_batches = _loaders(model, learnt, held_out)
    epochs, fewest = defaults.usual_length(survey, is_new)
    steps = run.count_steps(settings, len(batches), epochs, min(fewest, 5 * epochs * len(batches)))
    model.network.to(settings.device)
    optimizer = _optimizer(model, is_new)
    run.fit(
        model,
        optimizer,
        nn.CrossEntropyLoss(label_smoothing=settings.label_smoothing or 0.0),
        batches,
        valid_batches,
        out=out,
        resume=resume,
        steps=steps,
        static=True,
        summary=_summary(model, learnt, held_out),
        data={"training": learnt.fingerprint(), "validation": held_out.fingerprint()},
        scheduler=LambdaLR(optimizer, run.rise_and_fall(steps, _WARM_UP)),
        metrics=[Accuracy()],
        **run.best_by("accuracy", len(held_out)),
    )
    model.network.requires_grad_().eval()
    return model, model._score(held_out, settings, picture)


def _loaders(
    model: ImageClassifier, learnt: Images, held_out: Images
) -> tuple[ImageLoader, ImageLoader]:
    settings, framing = model.settings, model._framing
    numbers = {name: number for number, name in enumerate(model.classes)}
    labels = [numbers.get(name, IGNORE_INDEX) for name in true_labels(held_out, model.classes)]
    held_out = dataclasses.replace(held_out, labels=np.array(labels, np.int64))
    vary = framing.augmentation(bool(settings.flip), settings.shift or 0, settings.least_area or 1)
    size = min(settings.batch_size or 1, len(learnt))
    with decoding():
        learnt, transform = framing.for_epochs(learnt.with_classes(model.classes), vary)
        held_out, frame = framing.for_epochs(held_out, None)
        for images in (learnt, held_out):
            if images.size is None and len(images) < defaults.MANY:  # fail now, not an epoch in
                for position in range(len(images)):
                    images.image(position)
    return _FullBatches(learnt, transform, size, settings.seed), ImageLoader(held_out, frame, size)


class _FullBatches(ImageLoader):
    """Leaves out the few images, others in each epoch, that would make a short last batch.

    The step is then compiled for one shape, and batch norm never learns from an image or two.
    """

    def __init__(self, images: Images, transform: Transform | None, size: int, seed: int) -> None:
        super().__init__(images, transform, size, shuffle=True, seed=seed)
        self._full = len(images) // size

    def _planned(self, wanted: str) -> list[list[int]]:
        return super()._planned(wanted)[: self._full]


def _optimizer(model: ImageClassifier, is_new: bool) -> Optimizer:
    """Trained weights get AdamW, whose steps do not depend on the scale of their gradients."""
    settings, network = model.settings, model.network
    lr, decay = settings.lr or 0.0, settings.weight_decay or 0.0
    if is_new:
        return SGD(network.parameters(), lr, momentum=0.9, weight_decay=decay, nesterov=True)
    head = list(network.head().parameters())
    groups: list[dict[str, Any]] = [{"params": head, "lr": lr * _HEAD_HASTE}]
    if settings.freeze:
        network.train()  # so that the Trainer leaves the body, and its statistics, as they are
        network.body.requires_grad_(False).eval()
        network.head().requires_grad_()
    else:
        known = set(head)
        groups.insert(0, {"params": [x for x in network.parameters() if x not in known]})
    return AdamW(groups, lr, weight_decay=decay)


def _summary(model: ImageClassifier, learnt: Images, held_out: Images) -> str:
    settings = model.settings
    return (
        f"{len(learnt):,} images to learn from, {len(held_out):,} held out; "
        f"{len(model.classes):,} classes; {settings.model} on {settings.size}x{settings.size} "
        f"{'grey' if settings.grey else 'colour'} pixels, "
        f"{'mirrored at random' if settings.flip else 'never mirrored'}; "
        f"{run.count_weights(model.network):,} weights to learn"
    )


def _recommend_fine_tuning(files: Files, out: str | Path, count: int) -> None:
    words = ["sampan", "train", "classify-images", *paths_of(files), "--model", _RECOMMENDED]
    command = shlex.join([*words, "--out", os.fspath(Path(out)) + "-tuned"])
    warnings.warn(
        f"{count:,} photographs are too few to learn well from scratch; "
        f"fine-tuning will do better: {command}",
        stacklevel=3,
    )
