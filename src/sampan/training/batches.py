"""What a batch is, and how much it weighs in a mean."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan.core.creation import tensor
from sampan.core.tensor import Tensor
from sampan.core.trees import flatten, unflatten
from sampan.nn import CrossEntropyLoss, NLLLoss
from sampan.nn import functional as F
from sampan.nn.functional.losses import IGNORE_INDEX

Batch: TypeAlias = Sequence[Any]  # the model's inputs, and then the target
Loss: TypeAlias = Callable[[Any, Any], Tensor]
Count: TypeAlias = Callable[[Any], float | Tensor]

_CLASS_LOSSES = (CrossEntropyLoss, NLLLoss)  # a subclass may lay out its input in another way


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


def default_count(loss: Loss) -> Count:
    """What `loss` divides its sum by, if it follows the conventions of the built-in losses."""

    def count(target: Any) -> float:
        tensors, _ = flatten(target)
        if not tensors:
            raise TypeError("a batch must end with its target, a tensor or a container of tensors")
        if tensors[0].is_floating_point():
            return tensors[0].numel()
        classes = tensors[0].numpy()
        counted = classes != option_of(loss, "ignore_index", IGNORE_INDEX)
        weight = option_of(loss, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim == 1:
            # A class out of range is left for the loss to report.
            return float(weight.numpy().take(classes[counted], mode="clip").sum(dtype=np.float64))
        return int(np.count_nonzero(counted))

    return count


def for_metrics(loss: Loss, output: Any, target: Any) -> tuple[Any, Any]:
    """What `loss` was given, as metrics read it: the classes last, and -100 for what is ignored."""
    kind = loss.func if isinstance(loss, functools.partial) else loss
    has_classes_second = kind in (F.cross_entropy, F.nll_loss) or type(kind) in _CLASS_LOSSES
    if has_classes_second and output.ndim > 2:
        output = output.permute(0, *range(2, output.ndim), 1)
    ignored = option_of(loss, "ignore_index", IGNORE_INDEX)
    if ignored != IGNORE_INDEX and isinstance(target, Tensor) and not target.is_floating_point():
        classes = target.numpy().astype(np.int64)
        target = tensor(np.where(classes == ignored, IGNORE_INDEX, classes))
    return output, target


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
