"""From text files to a trained language model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sampan.core.creation import manual_seed, tensor
from sampan.data import Vocabulary
from sampan.optim import Adam
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks import run
from sampan.tasks.language_model import scoring
from sampan.tasks.language_model.model import LanguageModel, count_weights, describe
from sampan.tasks.language_model.settings import Settings
from sampan.tasks.language_model.units import LINE_END, Files, read_tokens
from sampan.training import Trainer

# Unless told how long to train, stop at whichever of these comes first.
_DEFAULT_STEPS = 3000
_DEFAULT_EPOCHS = 20

_HELD_OUT_PARTS = 10  # the last of this many is held out


def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[LanguageModel, dict[str, float]]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on the last tenth of the text,
    which is then left out of training. With `resume`, a run that `out` holds is carried on.
    """
    settings = Settings.parse(overrides)
    tokens, held_out = _read(files, valid, settings)
    vocabulary = Vocabulary.build(tokens, settings.max_vocabulary, reserved=[LINE_END])
    batches = scoring.windows(tokens, vocabulary, settings.batch_size, settings.window)
    steps = _count_steps(settings, len(batches))
    weights = count_weights(settings, vocabulary)
    _require_memory(weights)

    manual_seed(settings.seed)
    model = LanguageModel(settings, vocabulary)
    _start_from_frequencies(model, tokens)
    network = model.network.to(settings.device)
    optimizer = Adam(network.parameters())

    summary = (
        f"{len(tokens):,} {settings.unit}s to learn from, {len(held_out):,} held out; "
        f"a vocabulary of {len(vocabulary):,}; {weights:,} weights"
    )
    trainer = Trainer(
        network,
        optimizer,
        scoring.TokenLoss(),
        scheduler=OneCycleLR(optimizer, settings.lr, steps),
        max_grad_norm=settings.max_grad_norm or None,
        callbacks=run.callbacks(Path(out), settings, summary, model.save),
        stateful=True,
        precision=settings.precision,
    )
    data = {"training": _fingerprint(tokens), "validation": _fingerprint(held_out)}
    valid_batches = scoring.evaluation_windows(held_out, vocabulary)
    history = trainer.fit(
        batches,
        valid_batches,
        steps=steps,
        out=out,
        resume=resume,
        save_every=settings.save_every,
        keep=settings.keep,
        metadata={"data": data, **describe(run.essentials(settings), vocabulary)},
    )
    # A finished run that is resumed has no history if its metrics file was removed.
    loss = history[-1]["valid_loss"] if history else trainer.evaluate(valid_batches)["loss"]
    return model, scoring.scores(loss, held_out, vocabulary)


def _fingerprint(tokens: Sequence[str]) -> str:
    text = tokens if isinstance(tokens, str) else " ".join(tokens)
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{len(tokens):,} tokens with the hash {digest[:16]}"


def _read(
    files: Files, valid: Files | None, settings: Settings
) -> tuple[Sequence[str], Sequence[str]]:
    """The tokens to train on, and those to validate on."""
    tokens = read_tokens(files, settings.unit, settings.encoding)
    needed = max(2 * settings.batch_size, _HELD_OUT_PARTS)
    if len(tokens) < needed:
        names = files if isinstance(files, str | Path) else ", ".join(map(str, files))
        raise ValueError(
            f"{names} is too short: it has {len(tokens)} {settings.unit}s, and training at a "
            f"batch size of {settings.batch_size} needs at least {needed}"
        )
    if valid is not None:
        return tokens, read_tokens(valid, settings.unit, settings.encoding)
    cut = len(tokens) - len(tokens) // _HELD_OUT_PARTS
    return tokens[:cut], tokens[cut:]


def _count_steps(settings: Settings, steps_per_epoch: int) -> int:
    if settings.epochs is not None:
        return settings.epochs * steps_per_epoch
    return settings.steps or min(_DEFAULT_STEPS, _DEFAULT_EPOCHS * steps_per_epoch)


def _start_from_frequencies(model: LanguageModel, tokens: Sequence[str]) -> None:
    """Set the output bias to each token's log frequency.

    With a large vocabulary, the quickest other way to learn the frequencies is to saturate the top
    layer into a constant, after which the network ignores its input.
    """
    counts = np.bincount(model.vocabulary.encode(tokens), minlength=len(model.vocabulary)) + 1
    bias = model.network.state_dict()["out.bias"]
    bias.copy_(tensor(np.log(counts / counts.sum()), dtype=bias.dtype))


def _require_memory(weights: int) -> None:
    """Ask for it all at once, untouched. Asked bit by bit, the system would say yes, then kill."""
    try:
        np.empty((4, weights), np.float32)  # the weights, their gradients and Adam's two moments
    except (MemoryError, ValueError):
        raise MemoryError(f"{weights:,} weights are too many; lower hidden or layers") from None
