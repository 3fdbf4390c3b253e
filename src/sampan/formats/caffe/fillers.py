"""Caffe's ways to give weights their first values."""

from __future__ import annotations

import math
from collections.abc import Callable

from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange, zeros
from sampan.formats.caffe.fields import Fields
from sampan.nn import init
from sampan.untrusted import hint


def filled(filler: Fields, shape: tuple[int, ...]) -> Tensor:
    if filler.type not in _FILLERS:
        raise ValueError(f"there is no filler {filler.type!r}{hint(filler.type, _FILLERS)}")
    if filler.sparse != -1 and filler.type != "gaussian":
        raise ValueError(f"sparse applies to the gaussian filler, not to {filler.type}")
    return _FILLERS[filler.type](zeros(shape or (1,)), filler).reshape(shape)


def _gaussian(blob: Tensor, filler: Fields) -> Tensor:
    init.normal_(blob, filler.mean, filler.std)
    return blob if filler.sparse < 0 else blob * (rand(blob.shape) < filler.sparse / len(blob))


def _unit_ball(blob: Tensor, _: Fields) -> Tensor:
    rows = init.uniform_(blob).reshape(len(blob), -1)
    return rows / rows.sum(1, keepdim=True)


def _xavier(blob: Tensor, filler: Fields) -> Tensor:
    bound = math.sqrt(3 / _fan(blob, filler))
    return init.uniform_(blob, -bound, bound)


def _fan(blob: Tensor, filler: Fields) -> float:
    fan_in, fan_out = (blob.numel() / size for size in (*blob.shape, 1)[:2])
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[filler.variance_norm]


def _bilinear(blob: Tensor, _: Fields) -> Tensor:
    if blob.ndim != 4 or blob.shape[2] != blob.shape[3]:
        raise ValueError(f"the bilinear filler needs square kernels, not the shape {blob.shape}")
    size = blob.shape[3]
    ramp = 1 - (arange(size) - (size - 1) / 2).abs() / math.ceil(size / 2)
    return blob + ramp.unsqueeze(1) * ramp


_FILLERS: dict[str, Callable[[Tensor, Fields], Tensor]] = {
    "bilinear": _bilinear,
    "constant": lambda blob, filler: init.constant_(blob, filler.value),
    "gaussian": _gaussian,
    "msra": lambda blob, filler: init.normal_(blob, 0, math.sqrt(2 / _fan(blob, filler))),
    "positive_unitball": _unit_ball,
    "uniform": lambda blob, filler: init.uniform_(blob, filler.min, filler.max),
    "xavier": _xavier,
}
