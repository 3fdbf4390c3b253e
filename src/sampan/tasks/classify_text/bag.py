"""The model "bow": logistic regression on weighted n-grams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from sampan.core.tensor.creation import tensor
from sampan.data import Dataset
from sampan.ir.dtypes import int64
from sampan.ir.node import Array
from sampan.optim import SGD, Optimizer
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.method import Encoded, Method, Texts, tokenised
from sampan.tasks.classify_text.ngrams import Keys, Kind, keys_of, weights_of
from sampan.tasks.classify_text.settings import Settings
from sampan.tasks.example import Form
from sampan.zoo.text_classifiers import BagClassifier

_MOST_RIVALS = 8
MAX_BAG_WEIGHTS = 50_000_000  # with very many classes, fewer n-grams are kept


class Bag(Method):
    epochs = 10
    step_limits = (300, 20_000)

    network: BagClassifier

    def __init__(self, features: int, classes: int, dropout: float) -> None:
        self.network = BagClassifier(features, classes, dropout)
        self.summary = f"{features - 1:,} n-grams"

    @classmethod
    def start(
        cls, settings: Settings, examples: Dataset, labels: Labels, earlier: Self | None
    ) -> Self:
        bags = [keys_of(tokenised(texts, settings.max_length)[0]) for texts in examples["texts"]]
        old = earlier.network.keys.numpy() if earlier else np.array([Kind.PADDING], np.int32)
        room = max(MAX_BAG_WEIGHTS // len(labels.classes) - len(old), 0)
        keys, counts = _commonest(bags, old, min(settings.max_vocabulary - 1, room))
        members: list[list[Keys]] = [[] for _ in labels.classes]
        for bag, row in zip(bags, examples["labels"], strict=True):
            for number in labels.numbers(row):
                members[number].append(bag)
        rarity = np.log((1 + len(bags)) / (1 + counts)) + 1
        scales = weights_of(keys) * np.sqrt(rarity * _telling(keys, counts, members))

        method = cls(len(old) + len(keys), len(labels.classes), settings.dropout)
        method.network.keys.copy_(tensor(np.concatenate([old, keys])))
        method.network.scales[len(old) :] = tensor(scales.astype(np.float32))
        return method

    @classmethod
    def rebuild(cls, settings: Settings, classes: int, metadata: Mapping[str, Any]) -> Self:
        return cls(metadata["features"], classes, settings.dropout)

    def describe(self) -> dict[str, Any]:
        return {"features": len(self.network.keys)}

    def encode(self, examples: Sequence[Texts], max_length: int) -> Encoded:
        known, rows = self._sorted_keys
        bags, truncated = [], 0
        for texts in examples:
            tokens, is_cut = tokenised(texts, max_length)
            keys = keys_of(tokens)
            places = known.searchsorted(keys)
            bags.append(rows[places[known.take(places, mode="clip") == keys]])
            truncated += is_cut
        return Encoded(Dataset({"features": bags}), ["features"], truncated)

    def input_forms(self, texts: int) -> dict[str, Form]:
        return {"features": (int64, ("batch", "features"))}

    def optimizer(self, settings: Settings) -> Optimizer:
        """Plain descent, since an adaptive step would undo the scales.

        How far it goes is the regularisation, and more classes need it to go further: in
        cross-validation, the best rate is 10 to 30 for two classes and 75 to 200 for six. Every
        example moves the bias, so that takes far smaller steps.
        """
        rivals = min(max(len(self.network.bias) - 1, 1), _MOST_RIVALS)
        groups: list[dict[str, Any]] = [
            {"params": [self.network.weight], "lr": settings.lr * rivals},
            {"params": [self.network.bias], "lr": settings.lr / 100},
        ]
        return SGD(groups)

    @cached_property
    def _sorted_keys(self) -> tuple[Keys, Array]:
        keys = self.network.keys.numpy()
        rows = keys.argsort().astype(np.int32)
        return keys[rows], rows


def _commonest(bags: Sequence[Keys], old: Keys, limit: int) -> tuple[Keys, Array]:
    """The new keys that most bags have, sorted, and how many have each."""
    keys, counts = np.unique(np.concatenate(bags), return_counts=True)
    new = np.flatnonzero(~np.isin(keys, old))
    kept = np.sort(new[np.argsort(-counts[new], kind="stable")[:limit]])
    return keys[kept], counts[kept]


def _telling(keys: Keys, counts: Array, members: Sequence[Sequence[Keys]]) -> Array:
    """How much each key says about the class, given the bags of each class's `members`.

    That is naive Bayes's log ratio between a class and the rest (Wang and Manning 2012), as a root
    mean square over the classes.
    """
    squares = np.zeros(len(keys))
    for bags in filter(None, members):
        pooled = np.sort(np.concatenate(bags))
        inside = pooled.searchsorted(keys, "right") - pooled.searchsorted(keys, "left")
        own, others = inside + 1, counts - inside + 1
        squares += len(bags) * np.log((own / own.sum()) / (others / others.sum())) ** 2
    # Without the floor, new data of one class alone would leave every scale at zero.
    return np.sqrt(squares / max(sum(map(len, members)), 1)).clip(min=0.01)
