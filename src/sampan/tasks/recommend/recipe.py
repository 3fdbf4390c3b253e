"""From tables of ratings to a trained recommender."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sampan.core.random import manual_seed
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Loader, Vocabulary
from sampan.data.files import Files
from sampan.optim import Adam
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks import run
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.model import Scores
from sampan.tasks.recommend.model import Recommender, Scale
from sampan.tasks.recommend.reading import Layout, read_ratings
from sampan.tasks.recommend.settings import Settings
from sampan.training.batches import Loss

_DEFAULT_EPOCHS = 15
_AT_LEAST_STEPS = 300
_AT_MOST_STEPS = 100_000


@run.recipe(Recommender)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[Recommender, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on a tenth of each user's ratings,
    which is then left out of training. With `resume`, a run that `out` holds is carried on.
    """
    settings, earlier = settings_and_earlier(Recommender, overrides)
    _, given, layout = read_ratings(files, settings, earlier._layout if earlier else None)
    if valid is None:
        examples, held_out = given.split(settings.held_out, settings.seed, stratify="user")
    else:
        examples, held_out = given, read_ratings(valid, settings, layout).examples

    manual_seed(settings.seed)
    model = _new_model(settings, examples, given, layout, earlier)
    batches = _batches(model, examples, shuffle=True)
    steps = run.count_steps(
        settings, len(batches), _DEFAULT_EPOCHS, _AT_LEAST_STEPS, _AT_MOST_STEPS
    )
    optimizer = Adam(model.network.to(settings.device).parameters())
    run.fit(
        model,
        optimizer,
        _loss(model),
        batches,
        _batches(model, held_out, shuffle=False),
        out=out,
        resume=resume,
        steps=steps,
        static=True,
        summary=_summary(model, examples, held_out),
        data={"training": run.fingerprint(examples), "validation": run.fingerprint(held_out)},
        scheduler=OneCycleLR(optimizer, settings.lr, steps),
    )
    return model, model._scores(held_out)


def _new_model(
    settings: Settings,
    examples: Dataset,
    given: Dataset,
    layout: Layout,
    earlier: Recommender | None,
) -> Recommender:
    """It knows the ids of `examples`, and will not recommend what is rated anywhere in `given`."""
    users, items = (earlier.users, earlier.items) if earlier else [Vocabulary.build([])] * 2
    users = users.extended(examples["user"], settings.max_vocabulary)
    items = items.extended(examples["item"], settings.max_vocabulary)

    pairs = np.array([users.encode(given["user"]), items.encode(given["item"])], np.int64)
    if earlier:
        pairs = np.hstack([pairs, earlier._rated_pairs()])
    by, of = pairs[:, (pairs != Vocabulary.UNKNOWN).all(0)]
    rated = np.unique(by * len(items) + of)

    scale = _scale(examples["label"], earlier)
    model = Recommender(settings, users, items, scale, layout, len(rated))
    if earlier:
        carry_over(earlier.network, model.network)
    model.network.rated.copy_(tensor(rated))
    return model


def _scale(ratings: Sequence[float], earlier: Recommender | None) -> Scale:
    lowest, highest = float(np.min(ratings)), float(np.max(ratings))
    if earlier:
        old = earlier._scale
        return old._replace(lowest=min(old.lowest, lowest), highest=max(old.highest, highest))
    if lowest == highest:
        raise ValueError(f"every rating is {lowest:g}, so there is nothing to learn from")
    return Scale(float(np.mean(ratings)), float(np.std(ratings)), lowest, highest)


def _batches(model: Recommender, examples: Dataset, shuffle: bool) -> Loader:
    """Of users, items and targets (batch, 3): the rating, and its share of each bias's prior.

    An id's ratings share out its prior, which therefore weighs as much however many they are.
    """
    ids = {"user": model.users.encode(examples["user"])}
    ids["item"] = model.items.encode(examples["item"])
    shares = [1 / np.bincount(numbers)[numbers] for numbers in ids.values()]
    ratings = model._scale.standardised(np.asarray(examples["label"]))
    encoded = Dataset({**ids, "target": np.column_stack([ratings, *shares]).astype(np.float32)})
    settings = model.settings
    return Loader(encoded, encoded.names, settings.batch_size, shuffle=shuffle, seed=settings.seed)


def _loss(model: Recommender) -> Loss:
    """The mean squared error, and in training the penalties."""
    settings, network = model.settings, model.network

    def loss(output: tuple[Tensor, Tensor, Tensor], target: Tensor) -> Tensor:
        scores, *sides = output
        costs = (scores - target[:, 0]).square()
        if network.training:
            for rows, share in zip(sides, target[:, 1:].unbind(1), strict=True):
                costs = costs + settings.bias_prior * share * rows[:, 0].square()
                costs = costs + settings.penalty * rows[:, 1:].square().sum(1)
        return costs.mean()

    return loss


def _summary(model: Recommender, examples: Dataset, held_out: Dataset) -> str:
    text = (
        f"{len(examples):,} ratings to learn from, {len(held_out):,} held out; "
        f"{len(model.users) - 1:,} users and {len(model.items) - 1:,} items"
    )
    for role, ids in {"user": model.users, "item": model.items}.items():
        if count := ids.count_unknown(examples[role]):
            text += f"; the {role} of {count:,} ratings is beyond max_vocabulary"
    return text
