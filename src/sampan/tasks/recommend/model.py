"""A recommender as its users meet it: a network with its users, items and scale, in one file."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Vocabulary
from sampan.data.files import Files
from sampan.ir.dtypes import int64
from sampan.ir.node import Array
from sampan.tasks.example import Example, WithForward
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.predictions import Predictions
from sampan.tasks.recommend.reading import Layout, as_id, read_ratings
from sampan.tasks.recommend.settings import Settings
from sampan.zoo.latent_factors import MatrixFactorization

_SCORES_AT_ONCE = 2**16


class Scale(NamedTuple):
    """The network works in standard deviations from the mean, so one penalty suits any ratings."""

    mean: float
    deviation: float
    lowest: float
    highest: float

    def standardised(self, ratings: Array) -> Array:
        return ((ratings - self.mean) / self.deviation).astype(np.float32)

    def ratings(self, scores: Array) -> Array:
        ratings: Array = scores.astype(np.float64) * self.deviation + self.mean
        return ratings.clip(self.lowest, self.highest)


class Recommender(TaskModel[Settings]):
    """Predicts ratings and ranks items. An unknown id counts as an average one.

    An example is a dict of a "user" and an "item", and its answer has the "rating". With `top_k`
    it needs only the user, and gets the best unrated "items" and their "ratings", best first.
    """

    task = "recommend"
    _settings_type = Settings
    network: MatrixFactorization

    def __init__(
        self,
        settings: Settings,
        users: Vocabulary,
        items: Vocabulary,
        scale: Scale,
        layout: Layout,
        rated: int,
    ) -> None:
        self.settings = settings
        self.users = users
        self.items = items
        self._scale = scale
        self._layout = layout
        self.network = MatrixFactorization(len(users), len(items), settings.factors, rated).eval()
        self._score = compile(lambda users, items: self.network(users, items)[0], static=True)
        self._score_all = compile(self.network.score_all, static=True)

    def _predict(self, examples: Iterable[Any], settings: Settings) -> list[Answer]:
        ids: dict[str, list[str]] = {role: [] for role in self._known(settings)}
        for number, example in enumerate(examples, 1):
            if not (isinstance(example, Mapping) and ids.keys() <= example.keys()):
                wanted = " and ".join(map(repr, ids))
                raise ValueError(
                    f"example {number} must be a dict of {wanted}, not {example!r:.80}"
                )
            for role, column in ids.items():
                column.append(as_id(example[role]))
        return self._answers(ids, settings.top_k)

    def _known(self, settings: Settings) -> dict[str, Vocabulary]:
        """The ids of each role that an example must have."""
        return {"user": self.users} | ({} if settings.top_k else {"item": self.items})

    def _answers(self, ids: Mapping[str, Sequence[str]], top_k: int | None) -> list[Answer]:
        if not top_k:
            return [{"rating": x} for x in self._ratings(ids["user"], ids["item"]).tolist()]
        best = {user: self._best(user, top_k) for user in set(ids["user"])}
        return [best[user] for user in ids["user"]]

    @no_grad()
    def _ratings(self, users: Sequence[str], items: Sequence[str]) -> Array:
        pairs = self.users.encode(users), self.items.encode(items)
        scores = np.empty(len(users), np.float32)
        for start in range(0, len(users), _SCORES_AT_ONCE):
            part = slice(start, start + _SCORES_AT_ONCE)
            scores[part] = self._score(*(tensor(x[part]) for x in pairs)).numpy()
        return self._scale.ratings(scores)

    @no_grad()
    def _best(self, user: str, top_k: int) -> Answer:
        number = self.users.encode([user])
        scores = self._score_all(tensor(number)).numpy()[0]
        first = int(number[0]) * len(self.items)
        pairs = self.network.rated.numpy()
        own = pairs[slice(*np.searchsorted(pairs, [first, first + len(self.items)]))]
        unrated = np.delete(np.arange(len(scores)), [Vocabulary.UNKNOWN, *own % len(self.items)])
        best = unrated[np.argsort(-scores[unrated], kind="stable")[:top_k]]
        ratings = self._scale.ratings(scores[best]).tolist()
        return {"items": list(self.items.decode(best)), "ratings": ratings}

    def _rated_pairs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return np.divmod(self.network.rated.numpy(), len(self.items))

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        return self._scores(read_ratings(files, settings, self._layout).examples)

    def _scores(self, examples: Dataset) -> Scores:
        ratings = np.asarray(examples["label"])
        errors = self._ratings(examples["user"], examples["item"]) - ratings
        return {
            "rmse": math.sqrt(np.mean(errors**2)),
            "mae": float(np.mean(np.abs(errors))),
            "mean_rating_rmse": math.sqrt(np.mean((ratings - self._scale.mean) ** 2)),
            "examples": len(examples),
            "unknown_users": self.users.count_unknown(examples["user"]),
            "unknown_items": self.items.count_unknown(examples["item"]),
        }

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        known = self._known(settings)
        table, examples, _ = read_ratings(files, settings, self._layout, list(known))
        for role, ids in known.items():
            if count := ids.count_unknown(examples[role]):
                note = f"the {role} is unknown in {count:,} of {len(table):,} rows"
                print(f"{note}, and is taken for an average one", file=sys.stderr)
        answers = self._answers({role: examples[role] for role in known}, settings.top_k)
        lines = ["\t".join(x["items"]) if settings.top_k else f"{x['rating']:.4f}" for x in answers]
        return Predictions(table, answers, lines)

    def _example(self) -> Example:
        def ratings(users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
            mean, deviation, lowest, highest = self._scale
            scores: Tensor = self.network(users, items)[0]
            return (scores * deviation + mean).clamp(lowest, highest), scores

        inputs = dict.fromkeys(["users", "items"], (int64, ("batch",)))
        return Example.of(WithForward(self.network, ratings), inputs, ["ratings", "scores"])

    def _note(self) -> dict[str, Any]:
        return super()._note() | {"rated_pairs": self.network.rated.tolist()}

    def _describe(self) -> dict[str, Any]:
        return {
            "users": self.users.tokens,
            "items": self.items.tokens,
            "scale": self._scale._asdict(),
            "layout": self._layout._asdict(),
            "rated": self.network.rated.numel(),
        }

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        scale = Scale(**metadata["scale"])
        if not (all(map(math.isfinite, scale)) and scale.deviation > 0):
            raise ValueError(f"its ratings cannot have the scale {tuple(scale)}")
        layout = Layout(**metadata["layout"])
        if not layout.is_whole():
            raise ValueError("its layout lacks a column for users, items or ratings")
        users, items = Vocabulary(metadata["users"]), Vocabulary(metadata["items"])
        return cls(settings, users, items, scale, layout, metadata["rated"])
