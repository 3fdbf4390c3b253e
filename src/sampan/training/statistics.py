"""Figures that show which parameter is dead, frozen or blowing up."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from sampan.core.tensor import Tensor


def statistics(kind: str, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Four figures for each tensor, under names such as "gradient/out.weight/std"."""
    return {
        f"{kind}/{name}/{figure}": float(value)
        for name, tensor in tensors.items()
        if tensor.numel()
        for figure, value in _figures(tensor).items()
    }


@np.errstate(invalid="ignore", over="ignore")
def _figures(tensor: Tensor) -> dict[str, float]:
    values = tensor.detach().numpy()
    return {
        "mean": values.mean(dtype=np.float64),
        "std": values.std(dtype=np.float64),
        "max_abs": np.abs(values).max(),
        "zeros": (values == 0).mean(),
    }
