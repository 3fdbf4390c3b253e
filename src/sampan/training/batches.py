"""What a batch is, and how much it weighs in a mean."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan import nn
from sampan.core.creation import tensor
from sampan.core.tensor import Tensor
from sampan.core.trees import flatten, unflatten
from sampan.ir.node import Array
from sampan.nn import functional as F
from sampan.nn.functional.losses import IGNORE_INDEX

Batch: TypeAlias = Sequence[Any]  # the model's inputs, and then the target
Loss: TypeAlias = Callable[[Any, Any], Tensor]
Count: TypeAlias = Callable[[Any], float | Tensor]

# These very ones: a subclass may compute anything.
CLASS_LOSSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
_ELEMENT_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, nn.BCELoss, nn.BCEWithLogitsLoss),
)


def as_tensors(batch: Batch) -> Batch:
    """`batch` with a tensor in the place of each array, however deep."""
    if not isinstance(batch, tuple | list):
        raise TypeError(f"a batch must be a tuple (*inputs, target), not {type(batch).__name__}")
    if all(isinstance(part, Tensor) for part in batch):
        return tuple(batch)
    tensors, structure = flatten(batch)
    return tuple(unflatten(structure, tensors, _from_array))


def _from_array(value: Any) -> Any:
    return tensor(value) if isinstance(value, np.ndarray) else value


def digest(batch: Batch) -> str:
    """A short text that tells batches apart by the values of their tensors."""
    hashed = hashlib.sha256()
    for part in flatten(batch)[0]:
        hashed.update(repr(tuple(part.shape)).encode() + part.numpy().tobytes())
    return hashed.hexdigest()[:16]


def is_built_in_mean(loss: Loss) -> bool:
    """Whether `loss` is known to be a mean over what `default_count` counts."""
    is_built_in = kind_of(loss) in (*CLASS_LOSSES, *_ELEMENT_LOSSES)
    return is_built_in and option_of(loss, "reduction", "mean") == "mean"


def default_count(loss: Loss) -> Count:
    """What `loss` divides its sum by, if it follows the conventions of the built-in losses."""

    def count(target: Any) -> float:
        tensors, _ = flatten(target)
        if not tensors:
            return 1
        if tensors[0].is_floating_point() or kind_of(loss) in _ELEMENT_LOSSES:
            return tensors[0].numel()
        return float(class_weights(loss, tensors[0].numpy()).sum(dtype=np.float64))

    return count


def class_weights(loss: Loss, classes: Array) -> Array:
    """What each target weighs under the `ignore_index` and `weight` of a loss of classes."""
    counted: Array = classes != option_of(loss, "ignore_index", IGNORE_INDEX)
    weight = option_of(loss, "weight", None)
    if isinstance(weight, Tensor) and weight.ndim == 1:
        # A class out of range is left for the loss to report.
        return np.where(counted, weight.detach().numpy().take(classes, mode="clip"), 0)
    return counted


def kind_of(loss: Loss) -> Any:
    """A module's class, or a function without the keywords that are bound to it."""
    if isinstance(loss, functools.partial) and not loss.args:
        return loss.func
    return type(loss) if isinstance(loss, nn.Module) else loss


def option_of(loss: Loss, name: str, default: Any) -> Any:
    """An attribute of a loss module, or a keyword bound to a loss function."""
    if isinstance(loss, functools.partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def no_batches(purpose: str) -> ValueError:
    return ValueError(
        f"there are no {purpose} batches; a generator can be read only once, so for "
        "several passes give a list or an object with __iter__"
    )
