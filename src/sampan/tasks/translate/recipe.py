"""From pairs of sentences to a trained translator."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Any

from sampan.core.random import manual_seed
from sampan.data import Dataset, Vocabulary
from sampan.data.files import Files
from sampan.optim import AdamW
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks import run
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.model import Scores
from sampan.tasks.settings import with_columns_of
from sampan.tasks.translate.model import END_TOKEN, Translator, count_truncated, tokenized
from sampan.tasks.translate.reading import read_pairs, read_pairs_and_columns, refuse_idle_columns
from sampan.tasks.translate.settings import Settings

# Unless told how long to train: these epochs, or for a small file more, to make up these steps
_EPOCHS, _MOST_EPOCHS = 8, 100
_FEWEST_STEPS = 1500

_MOST_HELD_OUT = 3000  # enough for a steady score, and all of them are translated at the end
_WARM_UP_SHARE = 0.15


@run.recipe(Translator)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[Translator, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    `files` and `valid` are each a source and a target file, or tables. Returns the model and its
    scores on `valid`, or without that on pairs that are held out.
    """
    settings, earlier = settings_and_earlier(Translator, overrides)
    refuse_idle_columns(settings, files, valid or files)
    settings = with_columns_of(earlier.settings, settings) if earlier else settings
    pairs, settings = read_pairs_and_columns(files, settings)
    pairs = tokenized(pairs)
    if valid is None:
        share = min(settings.held_out, _MOST_HELD_OUT / len(pairs))
        pairs, held_out = pairs.split(share, settings.seed)
    else:
        held_out = tokenized(read_pairs(valid, settings))

    manual_seed(settings.seed)
    model = _untrained(pairs, settings, earlier)
    network = model.network.to(settings.device)
    batches = model._batches(pairs, settings, shuffle=True)
    at_least = min(_FEWEST_STEPS, _MOST_EPOCHS * len(batches))
    steps = run.count_steps(settings, len(batches), _EPOCHS, at_least)
    optimizer = AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=settings.weight_decay)
    summary = (
        f"{len(pairs):,} pairs to learn from, {count_truncated(pairs, settings):,} of them cut to "
        f"{settings.max_length} tokens; {len(held_out):,} held out; vocabularies of "
        f"{len(model.source_vocabulary):,} and {len(model.target_vocabulary):,}; "
        f"{run.count_weights(network):,} weights"
    )
    run.fit(
        model,
        optimizer,
        model._loss,
        batches,
        model._batches(held_out, settings),
        out=out,
        resume=resume,
        steps=steps,
        static=True,
        summary=summary,
        data={"training": _fingerprint(pairs), "validation": _fingerprint(held_out)},
        scheduler=OneCycleLR(
            optimizer, settings.lr, steps, pct_start=_WARM_UP_SHARE, anneal_strategy="linear"
        ),
        max_grad_norm=settings.max_grad_norm or None,
    )
    return model, model._scores(held_out, settings)


def _untrained(pairs: Dataset, settings: Settings, earlier: Translator | None) -> Translator:
    """A model for the words of `pairs`, which starts from the `earlier` one if there is one."""
    sources, targets = (list(chain(*pairs[f"{side}_tokens"])) for side in ("source", "target"))
    if not (sources and targets):
        raise ValueError(
            f"{pairs.where(0)}: all the {'targets' if sources else 'sources'} are blank"
        )
    empty = Vocabulary.build([], reserved=[END_TOKEN])
    source, target = (
        (earlier.source_vocabulary, earlier.target_vocabulary) if earlier else (empty, empty)
    )
    limits = settings.max_vocabulary, settings.min_count
    model = Translator(
        settings,
        source.extended(sources, *limits),
        target.extended(targets, *limits),
        length_ratio=len(targets) / len(sources),
    )
    if earlier:
        carry_over(earlier.network, model.network)
    return model


def _fingerprint(pairs: Dataset) -> str:
    return run.fingerprint(pairs.select("source", "target"))
