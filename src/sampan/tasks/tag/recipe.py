"""From tagged sentences to a trained tagger."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sampan.core.autograd import no_grad
from sampan.core.random import manual_seed
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, read_vectors
from sampan.data.files import Files
from sampan.metrics import Accuracy
from sampan.optim import AdamW
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks import run
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.model import Scores
from sampan.tasks.settings import with_columns_of
from sampan.tasks.tag.lexicon import Lexicon
from sampan.tasks.tag.model import Tagger, count_cut, require_columns
from sampan.tasks.tag.reading import read_tagged
from sampan.tasks.tag.scheme import Scheme, spans_of
from sampan.tasks.tag.settings import Settings

# Unless told how long to train: these epochs, or for a small file more, to make up these steps
_EPOCHS, _MOST_EPOCHS = 15, 100
_FEWEST_STEPS = 1500

_WARM_UP_SHARE = 0.1


@run.recipe(Tagger)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[Tagger, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on a tenth that is held out.
    """
    settings, earlier = settings_and_earlier(Tagger, overrides)
    settings = with_columns_of(earlier.settings, settings) if earlier else settings
    sentences = read_tagged(files, settings)
    if valid is None:
        sentences, held_out = sentences.split(settings.held_out, settings.seed)
    else:
        held_out = read_tagged(valid, settings)

    manual_seed(settings.seed)
    model, notes = _untrained(sentences, settings, earlier, "embedding" in overrides)
    if model._scheme.has_spans:
        held_out.map(spans_of, "tags")  # refuse now, not after training, what cannot be scored
    network = model.network.to(settings.device)
    batches = model._batches(sentences["columns"], settings, sentences["tags"], shuffle=True)
    at_least = min(_FEWEST_STEPS, _MOST_EPOCHS * len(batches))
    steps = run.count_steps(settings, len(batches), _EPOCHS, at_least)
    optimizer = AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=settings.weight_decay)
    lexicon, cut = model._lexicon, count_cut(sentences["columns"], settings)
    summary = (
        f"{len(sentences):,} sentences to learn from, {cut:,} of them cut into parts of "
        f"{settings.max_length} tokens; {len(held_out):,} held out; "
        f"{len(model.tags):,} tags; a vocabulary of {len(lexicon.words):,} {lexicon.unit}s{notes}; "
        f"{run.count_weights(network):,} weights"
    )
    run.fit(
        model,
        optimizer,
        network.loss,
        batches,
        model._batches(held_out["columns"], settings, held_out["tags"]),
        out=out,
        resume=resume,
        steps=steps,
        static=True,
        summary=summary,
        data={"training": run.fingerprint(sentences), "validation": run.fingerprint(held_out)},
        scheduler=OneCycleLR(
            optimizer, settings.lr, steps, pct_start=_WARM_UP_SHARE, anneal_strategy="linear"
        ),
        max_grad_norm=settings.max_grad_norm or None,
        metrics=[_PathAccuracy(model._decode)],
        monitor="valid_accuracy",  # the loss starts to rise long before the tags stop improving
        maximize=True,
    )
    return model, model._scores(held_out, settings)


class _PathAccuracy(Accuracy):
    _follows_loss = False  # the tags mark what is ignored, and a CRF's gradient is slow to ask

    def __init__(self, decode: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self._decode = decode

    def update(self, output: Tensor, target: Tensor) -> None:
        super().update(self._decode(output), target)


@no_grad()
def _untrained(
    sentences: Dataset, settings: Settings, earlier: Tagger | None, is_width_given: bool
) -> tuple[Tagger, str]:
    """A model that starts from `earlier`, from word vectors or afresh, and a summary's note."""
    columns = sentences["columns"]
    lexicon = earlier._lexicon if earlier else Lexicon.empty(columns)
    require_columns(columns, lexicon)
    lexicon = lexicon.extended(columns, settings.max_vocabulary)
    scheme = Scheme.learn(sentences["tags"], earlier.tags if earlier else ())
    table, notes = None, ""
    if settings.vectors:
        vectors = read_vectors(settings.vectors, keep=lexicon.words)
        table, found = vectors.table_for(lexicon.words, settings.seed)
        if table.shape[1] != settings.embedding and (earlier or is_width_given):
            raise ValueError(
                f"{settings.vectors} has vectors of {table.shape[1]} numbers, "
                f"but embedding is {settings.embedding}"
            )
        settings = dataclasses.replace(settings, embedding=table.shape[1])
        notes = f", {found:,} of them with vectors"
    model = Tagger(settings, lexicon, scheme)
    if table is not None:
        model.network.words.weight.copy_(tensor(table))
    if earlier:
        carry_over(earlier.network, model.network)
    counts = model.network.word_counts
    counts.copy_(counts.maximum(tensor(lexicon.count_words(columns), dtype=counts.dtype)))
    return model, notes
