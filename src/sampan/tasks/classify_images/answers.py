"""What is said of each image, and how that is written down."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan.data import Dataset
from sampan.data.files import printable
from sampan.ir.node import Array
from sampan.tasks.images import tabbed
from sampan.tasks.predictions import Predictions

Outcome: TypeAlias = Array | ValueError  # an image's numbers, or why it could not be read


def ranking(log_probabilities: Array, count: int) -> list[int]:
    """The likeliest classes. The lower one wins a tie."""
    order: list[int] = np.argsort(-log_probabilities, kind="stable")[:count].tolist()
    return order


def answer(outcome: Outcome, classes: Sequence[str], top_k: int) -> dict[str, Any]:
    if isinstance(outcome, ValueError):
        return {"label": None, "probabilities": {}, "error": printable(str(outcome))}
    top = {classes[n]: float(f"{np.exp(outcome[n]):.6g}") for n in ranking(outcome, top_k)}
    return {"label": next(iter(top)), "probabilities": top}


def stacked(features: Sequence[Outcome]) -> Array:
    """An image that could not be read keeps its row, which is all NaN."""
    first = next((x for x in features if not isinstance(x, ValueError)), None)
    if first is None:
        raise ValueError(f"no image can be read: {features[0]}" if features else "give an image")
    absent = np.full_like(first, np.nan)
    return np.stack([absent if isinstance(x, ValueError) else x for x in features])


def label_predictions(paths: Sequence[str], answers: Sequence[Mapping[str, Any]]) -> Predictions:
    names = list(map(printable, paths))
    outputs, lines, table = [], [], []
    for name, said in zip(names, answers, strict=True):
        outputs.append({"input": name, **said})
        top = said["probabilities"].items()
        lines.append(
            tabbed(name, *(cell for label, share in top for cell in (label, f"{share:.4f}")))
        )
        row: dict[str, Any] = {}  # by rank; a column for each class would be mostly empty
        for rank, (label, share) in enumerate(top, 1):
            ending = f"_{rank}" if rank > 1 else ""
            row |= {f"label{ending}": label, f"probability{ending}": share}
        table.append(row or {"label": None, "probability": None, "error": said["error"]})
    return Predictions(Dataset({"input": names}), outputs, lines, table)
