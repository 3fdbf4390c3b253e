"""From text files to a trained language model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sampan.core.random import manual_seed
from sampan.core.tensor.creation import tensor
from sampan.data import Vocabulary
from sampan.data.files import Files
from sampan.nn import init
from sampan.optim import SGD, Adam, Optimizer
from sampan.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR
from sampan.tasks import run
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.language_model import scoring
from sampan.tasks.language_model.model import LanguageModel, count_weights
from sampan.tasks.language_model.settings import Settings
from sampan.tasks.language_model.units import LINE_END, read_tokens
from sampan.tasks.model import Scores

# Unless told how long to train, stop at whichever of these comes first.
_DEFAULT_STEPS = 3000
_DEFAULT_EPOCHS = 20


@run.recipe(LanguageModel)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[LanguageModel, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on the end of the text,
    which is then left out of training. With `resume`, a run that `out` holds is carried on.
    """
    settings, earlier = settings_and_earlier(LanguageModel, overrides)
    tokens, held_out = _read(files, valid, settings)
    vocabulary = _vocabulary(tokens, settings, earlier)
    batches = scoring.windows(tokens, vocabulary, settings.batch_size, settings.window)
    steps = run.count_steps(settings, len(batches), _DEFAULT_EPOCHS, at_most=_DEFAULT_STEPS)
    weights = count_weights(settings, vocabulary)
    _require_memory(weights)

    manual_seed(settings.seed)
    left_out = max(vocabulary.count_unknown(set(tokens)), earlier._left_out if earlier else 0)
    model = LanguageModel(settings, vocabulary, left_out)
    _initialise(model, tokens)
    if earlier:
        carry_over(earlier.network, model.network)
    parameters = model.network.to(settings.device).parameters()
    optimizer = (SGD if settings.optimizer == "sgd" else Adam)(parameters, settings.lr)

    summary = (
        f"{len(tokens):,} {settings.unit}s to learn from, {len(held_out):,} held out; "
        f"a vocabulary of {len(vocabulary):,}; {weights:,} weights"
    )
    if steps < len(batches):
        summary += f"; {steps:,} steps read {steps / len(batches):.0%} of the text, --epochs 1 all"
    history = run.fit(
        model,
        optimizer,
        scoring.TokenLoss(),
        batches,
        scoring.evaluation_windows(held_out, vocabulary),
        out=out,
        resume=resume,
        steps=steps,
        summary=summary,
        data={"training": _fingerprint(tokens), "validation": _fingerprint(held_out)},
        keep_best=False,
        scheduler=_schedule(optimizer, settings, steps, len(batches)),
        max_grad_norm=settings.max_grad_norm or None,
        stateful=True,
        batch_dim=1,
    )
    if not history:  # a finished run that is resumed has none if its metrics file was removed
        return model, model._score(held_out)
    return model, model._report(history[-1]["valid_loss"], held_out)


def _fingerprint(tokens: Sequence[str]) -> str:
    text = tokens if isinstance(tokens, str) else " ".join(tokens)
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{len(tokens):,} tokens with the hash {digest[:16]}"


def _read(
    files: Files, valid: Files | None, settings: Settings
) -> tuple[Sequence[str], Sequence[str]]:
    """The tokens to train on, and those to validate on."""
    tokens = read_tokens(files, settings.unit, settings.encoding)
    needed = 2 * settings.batch_size
    if len(tokens) < needed:
        names = files if isinstance(files, str | Path) else ", ".join(map(str, files))
        raise ValueError(
            f"{names} is too short: it has {len(tokens)} {settings.unit}s, and training at a "
            f"batch size of {settings.batch_size} needs at least {needed}"
        )
    if valid is not None:
        return tokens, read_tokens(valid, settings.unit, settings.encoding)
    cut = len(tokens) - max(int(len(tokens) * settings.held_out), 1)
    return tokens[:cut], tokens[cut:]


def _vocabulary(
    tokens: Sequence[str], settings: Settings, earlier: LanguageModel | None
) -> Vocabulary:
    if earlier:
        return earlier.vocabulary.extended(tokens, settings.max_vocabulary)
    return Vocabulary.build(tokens, settings.max_vocabulary, reserved=[LINE_END])


def _schedule(optimizer: Optimizer, settings: Settings, steps: int, epoch: int) -> LRScheduler:
    """`epoch` is the number of steps in one."""
    if (level := settings.halve_after) is None:
        return OneCycleLR(optimizer, settings.lr, steps, cycle_momentum=settings.optimizer != "sgd")
    return LambdaLR(optimizer, lambda step: 0.5 ** max(step // epoch + 1 - level, 0))


def _initialise(model: LanguageModel, tokens: Sequence[str]) -> None:
    """Draw all weights from `init_range`, or else set the output bias to the log frequencies.

    With a large vocabulary, Adam's quickest other way to learn the frequencies is to saturate the
    top layer into a constant, after which the network ignores its input.
    """
    if (bound := model.settings.init_range) is not None:
        for weights in model.network.parameters():
            init.uniform_(weights, -bound, bound)
        return
    counts = np.bincount(model.vocabulary.encode(tokens), minlength=len(model.vocabulary)) + 1
    bias = model.network.state_dict()["out.bias"]
    bias.copy_(tensor(np.log(counts / counts.sum()), dtype=bias.dtype))


def _require_memory(weights: int) -> None:
    """Ask for it all at once, untouched. Asked bit by bit, the system would say yes, then kill."""
    try:
        np.empty((4, weights), np.float32)  # the weights, their gradients and Adam's two moments
    except (MemoryError, ValueError):
        raise MemoryError(f"{weights:,} weights are too many; lower hidden or layers") from None
