"""From a network and a provider to a trained model."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from sampan.core.random import manual_seed
from sampan.data import Stream
from sampan.data.files import Files
from sampan.nn.parameter import uninitialized, weight_limit
from sampan.tasks import run
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.custom import user_code
from sampan.tasks.custom.model import CustomModel, open_stream, require_types
from sampan.tasks.custom.settings import OPTIMIZERS, Settings
from sampan.tasks.model import Scores

_DEFAULT_EPOCHS = 10
_START_BYTES = 1 << 16


@run.recipe(CustomModel)
@user_code.blamed()
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[CustomModel, Scores]:
    """Train on what the provider yields for `files`, and leave the run in the directory `out`.

    Keywords override settings, of which `network` and `provider` are needed. Returns the model and
    its scores on `valid`, or without that on a seeded share of the samples, which is held out.
    """
    settings, earlier = settings_and_earlier(CustomModel, overrides)
    if settings.model is not None:
        raise ValueError(f"model must name an earlier run, but there is none at {settings.model}")
    for name in ("network", "provider"):
        if getattr(settings, name) is None:
            raise ValueError(f'the custom task needs a {name}, as in: {name} = "FILE.py:NAME"')
    if settings.epochs is None and settings.steps is None:
        settings = dataclasses.replace(settings, epochs=_DEFAULT_EPOCHS)
    manual_seed(settings.seed)
    training, held_out = _streams(files, valid, settings)

    if isinstance(settings.network, dict):
        with uninitialized(), weight_limit():  # drawing the weights up to the limit takes minutes
            CustomModel(settings, training.input_types)
    model = CustomModel(settings, training.input_types)
    network, objective = model.network, model.objective
    if earlier:
        carry_over(earlier.network, network, _added(earlier, model))
    parameters = list(network.to(settings.device).parameters())
    objective.to(settings.device)  # for its class weights
    rate = {} if settings.lr is None else {"lr": settings.lr}
    arguments = (settings.optimizer_args or {}) | rate
    optimizer = user_code.call(
        OPTIMIZERS[settings.optimizer], "optimizer_args", arguments, parameters
    )

    size, options = settings.batch_size, {"seed": settings.seed, "bucket_by": settings.bucket_by}
    run.fit(
        model,
        optimizer,
        objective,
        model._batches(training, network, size, **options),
        model._batches(held_out, network, size, **options),
        out=out,
        resume=resume,
        steps=settings.steps,
        summary=f"{training.name} reads {training._sources()}"
        + (f", of which {settings.held_out:.3g} is held out" if valid is None else "")
        + f"; {sum(x.numel() for x in parameters):,} weights",
        data={
            "training": _fingerprint(training),
            "validation": _fingerprint(held_out),
            "contents": _contents([*training.files, *held_out.files]),
        },
        metrics=objective.metrics(settings.metrics),
        max_grad_norm=settings.max_grad_norm or None,
    )
    network.eval()
    return model, model._score(held_out, model.settings)


def _streams(files: Files, valid: Files | None, settings: Settings) -> tuple[Stream, Stream]:
    training = open_stream(files, settings, is_train=True)
    held_out = open_stream(files if valid is None else valid, settings, is_train=False)
    require_types(held_out, training.input_types)
    if valid is not None:
        return training, held_out
    return training.split(settings.held_out, settings.seed, held_out)


def _added(earlier: CustomModel, model: CustomModel) -> list[int]:
    """How many entries each vocabulary, and the label, has gained."""
    return [
        kind.dim - earlier.input_types[name].dim
        for name, kind in model.input_types.items()
        if name in earlier.input_types and (kind.kind != "dense_vector" or name == model.label)
    ]


def _fingerprint(stream: Stream) -> str:
    """Of each file's size and start, which is all that some checkpoints record."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, map(Path, stream.files)):
        with path.open("rb") as file:
            digest.update(b"%d\n%b" % (path.stat().st_size, file.read(_START_BYTES)))
    return f"{len(stream.files):,} files with the hash {digest.hexdigest()[:16]}"


def _contents(files: list[str]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, map(Path, dict.fromkeys(files))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"the hash {digest.hexdigest()[:16]}"
