"""How a network's output is compared with a label, scored, and read as an answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sampan import nn
from sampan.core.autograd import is_grad_enabled
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.input_types import InputType
from sampan.ir.dtypes import float32
from sampan.ir.sizes import describe
from sampan.metrics import F1, RMSE, Accuracy, Metric, Perplexity
from sampan.tasks.class_scores import score_counts
from sampan.tasks.custom.user_code import call
from sampan.tasks.model import Scores

_OF_CLASSES = {"cross_entropy": nn.CrossEntropyLoss, "nll": nn.NLLLoss}
_OF_VECTORS = {"mse": nn.MSELoss, "l1": nn.L1Loss, "bce_with_logits": nn.BCEWithLogitsLoss}
LOSSES = _OF_CLASSES | _OF_VECTORS
_METRICS = {"accuracy": Accuracy, "f1": F1, "perplexity": Perplexity, "rmse": RMSE}
_MOST_CLASSES_LISTED = 1000  # more are a vocabulary


class ClassScores(F1):
    """Counts as `F1` does. A metric gives only numbers, so its table is asked for afterwards."""

    def compute(self) -> dict[str, float]:
        return {}

    def scores(self) -> Scores:
        counts: dict[str, Counter[str]] = {x: Counter() for x in ("correct", "predicted", "true")}
        for (outcome, label), count in self._totals.items():
            counts[outcome][str(label)] = count
        scores = score_counts(*counts.values())
        return scores if len(scores["classes"]) <= _MOST_CLASSES_LISTED else {"f1": scores["f1"]}


class Objective(nn.Module):
    """A loss for a label of some type. A network gives its scores on the last axis."""

    def __init__(self, label: InputType, name: str | None, arguments: Mapping[str, Any]) -> None:
        self.label = label
        self.has_classes = label.kind == "integer_value"
        if not self.has_classes and (label.is_sparse or label.depth):
            raise ValueError(
                f"the label is {label}, but must be a dense_vector, or an integer_value at any "
                "depth; the setting `label` chooses another input"
            )
        suitable = _OF_CLASSES if self.has_classes else _OF_VECTORS
        self.name = name or next(iter(suitable))
        if self.name not in suitable:
            raise ValueError(f"the label is {label}, so loss must be one of {', '.join(suitable)}")
        if "reduction" in arguments or "ignore_index" in arguments:
            raise ValueError("loss_args cannot set reduction or ignore_index")
        given = {
            k: tensor(x, dtype=float32) if isinstance(x, list) else x for k, x in arguments.items()
        }
        self.loss = call(LOSSES[self.name], "loss_args", given)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        wanted = (*target.shape, self.label.dim) if self.has_classes else target.shape
        if not isinstance(output, Tensor) or output.shape != wanted:
            found = describe(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"the label is {self.label}, so the network must return one tensor of shape "
                f"{describe(wanted)}, not {found}"
            )
        if is_grad_enabled() and not output.requires_grad:
            raise ValueError(
                "the network's result depends on no parameter that requires a gradient, so it "
                "cannot learn; look for detach, no_grad, a cast to integers or frozen weights"
            )
        if self.has_classes:
            output, target = output.flatten(0, -2), target.flatten()
        loss: Tensor = self.loss(output, target)
        return loss

    def metrics(self, names: Sequence[str] | None) -> list[Metric]:
        suitable = ["rmse"] if self.name in ("mse", "l1") else ["accuracy", "f1", "perplexity"]
        names = suitable[:1] if names is None else list(dict.fromkeys(map(str.lower, names)))
        for name in names:
            if name not in suitable:
                raise ValueError(
                    f"the metrics for {self.name} are {', '.join(suitable)}, not {name!r}"
                )
        return [_METRICS[name]() for name in names]

    def answers(self, output: Tensor) -> dict[str, list[Any]]:
        """Each part of the answer, for a whole batch. The first is the answer in brief."""
        output = output.to("cpu").float()
        if not self.has_classes:
            is_logit = self.name == "bce_with_logits"
            return (
                {"probabilities": output.sigmoid().tolist()}
                if is_logit
                else {"values": output.tolist()}
            )
        scores = output.numpy()
        best = np.ma.masked_where(np.isnan(scores).any(-1), scores.argmax(-1)).tolist()  # as None
        if self.label.depth:
            return {"labels": best}
        return {"label": best, "probabilities": output.softmax(-1).tolist()}
