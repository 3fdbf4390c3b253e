"""Reading a model's output as classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.metric import Tally
from sampan.nn.functional.losses import IGNORE_INDEX


class ClassTally(Tally):
    """A tally of a classifier's outputs, which are logits or probabilities as `from_logits` says.

    Where that is not said, they are read as logits. `compute` refuses if it would have made a
    difference, and all of them may as well have been probabilities.
    """

    def __init__(self, *, from_logits: bool | None = None) -> None:
        super().__init__()
        self._from_logits = from_logits
        self._loss_takes_logits: bool | None = None  # a Trainer says so, for one evaluation
        self._evidence: Counter[str] = Counter()  # of batches

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._evidence.update(other._evidence)

    def reset(self) -> None:
        super().reset()
        self._evidence.clear()
        self._loss_takes_logits = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"evidence": dict(self._evidence)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._evidence = Counter(state_dict.get("evidence", {}))

    def _require_settled(self) -> None:
        if self._evidence["doubtful"] and not self._evidence["logits"]:
            raise ValueError(
                f"{type(self).__name__}: the outputs look like probabilities, which score "
                "differently from logits; say which they are with from_logits=False or True"
            )

    def _scores(self, output: Array, target: Array, is_ranking: bool = True) -> tuple[Array, Array]:
        """The logits (examples, classes) and true classes (examples,) of the targets that count.

        One output for each target stands for two classes. With `is_ranking`, only the order of an
        example's scores need be right.
        """
        if output.dtype.kind != "f":
            raise ValueError(f"the output must hold scores in floating point, not {output.dtype}")
        is_binary = output.shape in (target.shape, (*target.shape, 1))
        if not is_binary and output.shape[:-1] != target.shape:
            raise ValueError(
                f"an output of shape {output.shape} does not fit a target of shape {target.shape}; "
                "the classes go on its last axis"
            )
        counts = target != IGNORE_INDEX
        scores = (output.reshape(*target.shape, 1) if is_binary else output)[counts]
        if is_binary or not is_ranking:
            scores = self._as_logits(scores, is_ranking)
        return scores, _classes(target[counts], scores.shape[1])

    @np.errstate(divide="ignore")
    def _as_logits(self, scores: Array, is_ranking: bool) -> Array:
        is_binary = scores.shape[1] == 1
        is_outside = ((scores < 0) | (scores > 1)).any()
        from_logits = self._loss_takes_logits if self._from_logits is None else self._from_logits
        if from_logits is None and scores.size:
            sums_to_one = is_binary or np.allclose(scores.sum(axis=1), 1, atol=1e-2)
            matters = not is_ranking or ((scores > 0) & (scores <= 0.5)).any()
            self._evidence["logits"] += bool(is_outside or not sums_to_one)
            self._evidence["doubtful"] += bool(matters)
        if from_logits is not False:
            return np.hstack([np.zeros_like(scores), scores]) if is_binary else scores
        if is_ranking:  # a regression on 0 and 1 may go beyond them
            return np.hstack([1 - scores, scores])
        if is_outside:
            raise ValueError("the output must hold probabilities, or else from_logits be True")
        scores = scores.astype(np.float64)
        logits: Array = np.log(np.hstack([1 - scores, scores]) if is_binary else scores)
        return logits

    def _predictions(self, output: Array, target: Array) -> tuple[Array, Array]:
        """The predicted and the true classes of the targets that count, from scores or classes."""
        if output.dtype.kind == "f":
            scores, classes = self._scores(output, target)
            return scores.argmax(axis=1), classes
        if output.shape != target.shape:
            raise ValueError(
                f"predicted classes of shape {output.shape} do not fit a target of shape "
                f"{target.shape}"
            )
        counts = target != IGNORE_INDEX
        return output[counts].astype(np.int64), _classes(target[counts], np.inf)


def _classes(target: Array, bound: float) -> Array:
    is_class = (target >= 0) & (target < bound) & (target == np.floor(target))
    if not is_class.all():
        raise ValueError(
            f"target {target[~is_class][0]} is not a whole number from 0 to below {bound}, "
            f"nor {IGNORE_INDEX}"
        )
    return target.astype(np.int64)
