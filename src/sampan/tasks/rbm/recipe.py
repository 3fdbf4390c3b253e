"""From images to a trained restricted Boltzmann machine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sampan.core.random import manual_seed
from sampan.data import Images
from sampan.data.files import Files
from sampan.distributed import world
from sampan.optim import SGD
from sampan.tasks import run
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.images import decoding, read_for_training
from sampan.tasks.model import Scores
from sampan.tasks.rbm.filters import draw_filters
from sampan.tasks.rbm.model import RBMModel
from sampan.tasks.rbm.reading import Batches, Shape

_FILTERS = "filters.png"
_DEFAULT_EPOCHS = 10
_AT_LEAST_STEPS = 500


@run.recipe(RBMModel, _FILTERS)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[RBMModel, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on a tenth that is held out.
    With `resume`, a run that `out` holds is carried on.
    """
    settings, earlier = settings_and_earlier(RBMModel, overrides)
    images, held_out = read_for_training(files, valid, settings, labelled=False, grey=settings.grey)
    with decoding():
        shape = earlier.shape if earlier else Shape.suiting(images, settings.size)
        batches = Batches(images, shape, settings, shuffle=True)
        held_batches = Batches(held_out, shape, settings)

    manual_seed(settings.seed)
    model = RBMModel(settings, shape)
    if earlier:
        carry_over(earlier.network, model.network)
    network = model.network.to(settings.device)
    initial = model._scores(held_batches)["reconstruction_error"]
    optimizer = SGD(
        network.parameters(), settings.lr, settings.momentum, weight_decay=settings.weight_decay
    )
    run.fit(
        model,
        optimizer,
        network.loss,
        batches,
        held_batches,
        out=out,
        resume=resume,
        steps=run.count_steps(settings, len(batches), _DEFAULT_EPOCHS, _AT_LEAST_STEPS),
        static=True,
        summary=_summary(shape, images, held_out, initial),
        data={"training": images.fingerprint(), "validation": held_out.fingerprint()},
    )
    if not world().rank:
        draw_filters(network.rbm.weight.detach().numpy().reshape(-1, *shape), Path(out, _FILTERS))
    return model, {"initial_reconstruction_error": initial, **model._scores(held_batches)}


def _summary(shape: Shape, images: Images, held_out: Images, initial: float) -> str:
    colour = "grey" if shape.channels == 1 else "colour"
    return (
        f"{len(images):,} images to learn from, {len(held_out):,} held out, at {shape.width} x "
        f"{shape.height} in {colour}; the reconstruction error before training is {initial:.4f}"
    )
