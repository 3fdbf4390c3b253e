"""Reading a model's output as classes."""

from __future__ import annotations

import numpy as np

from sampan.ir.node import Array
from sampan.nn.functional.losses import IGNORE_INDEX


def class_scores(output: Array, target: Array) -> tuple[Array, Array]:
    """The scores (examples, classes) and the true classes (examples,) of the targets that count.

    One logit for each target stands for two classes, with scores 0 and that logit.
    """
    if output.dtype.kind != "f":
        raise ValueError(f"the output must hold scores in floating point, not {output.dtype}")
    if output.shape in (target.shape, (*target.shape, 1)):
        logits = output.reshape(target.shape)
        output = np.stack([np.zeros_like(logits), logits], axis=-1)
    if output.shape[:-1] != target.shape:
        raise ValueError(
            f"an output of shape {output.shape} does not fit a target of shape {target.shape}; "
            "the classes go on its last axis"
        )
    counts = target != IGNORE_INDEX
    return output[counts], _classes(target[counts], output.shape[-1])


def predictions(output: Array, target: Array) -> tuple[Array, Array]:
    """The predicted and the true classes of the targets that count, from scores or classes."""
    if output.dtype.kind == "f":
        scores, classes = class_scores(output, target)
        return scores.argmax(axis=1), classes
    if output.shape != target.shape:
        raise ValueError(
            f"predicted classes of shape {output.shape} do not fit a target of shape {target.shape}"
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
