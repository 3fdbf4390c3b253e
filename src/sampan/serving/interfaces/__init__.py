"""An interface for each task."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sampan.serving.interfaces import custom, images, network, tables, text
from sampan.serving.interfaces.base import Interface
from sampan.tasks import TaskModel

INTERFACES: dict[str, Callable[[Any], Interface[Any]]] = {
    "language-model": text.Scoring,
    "classify-text": text.Classifying,
    "classify-images": images.Classifying,
    "tag": text.Tagging,
    "translate": text.Translating,
    "recommend": tables.Recommending,
    "series": tables.Forecasting,
    "rbm": images.Encoding,
    "custom": custom.Samples,
    "network": network.Tensors,
}


def interface_for(model: TaskModel[Any]) -> Interface[Any]:
    if not isinstance(model, TaskModel):
        raise TypeError(f"expected a model from sampan.tasks.load, not a {type(model).__name__}")
    return INTERFACES[model.task](model)
