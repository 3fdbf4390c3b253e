"""A network's weights: their saved or first values, who shares them, and how fast each learns."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sampan.core.autograd import no_grad
from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange, tensor, zeros
from sampan.formats.caffe.files import Array, array_of
from sampan.formats.caffe.layers import Builder, Slot
from sampan.formats.caffe.schema import SCHEMA, Fields, label
from sampan.formats.protobuf import Message
from sampan.nn import FeedForwardNet, init
from sampan.untrusted import hint, within


class Multipliers(NamedTuple):
    """A parameter's factors on the solver's learning rate and weight decay."""

    lr_mult: float = 1.0
    decay_mult: float = 1.0


class Saved(NamedTuple):
    """The blobs that a file has for one layer."""

    path: Path
    blobs: Sequence[Message]


def saved_in(net: Message, path: Path) -> dict[str, Saved]:
    return {layer.name: Saved(path, layer.blobs) for layer in net.layer if layer.blobs}


class Weights:
    """Tensors go by their names in the state dict."""

    def __init__(self, builders: Sequence[Builder]) -> None:
        self._builders = [builder for builder in builders if builder.slots]
        for name, count in Counter(builder.layer.name for builder in self._builders).items():
            if count > 1:
                raise ValueError(f"{count} layers with weights are named {name!r}; rename them")
        self.shared: dict[str, str] = {}
        owners: dict[str, tuple[str, Slot]] = {}
        factors: dict[str, dict[str, float]] = {}
        for builder in self._builders:
            with within(label(builder.layer)):
                for name, slot, param in _places(builder):
                    owner, first = owners.get(param.name, (name, slot))
                    if param.name:
                        owners[param.name] = owner, first
                    if owner != name:
                        _require_alike(param.name, first, slot)
                        self.shared[name] = owner
                    _note_factors(factors.setdefault(owner, {}), param)
        self._multipliers = {name: Multipliers(**given) for name, given in factors.items()}

    def multipliers(self, net: FeedForwardNet) -> dict[str, Multipliers]:
        return {name: self._multipliers[name] for name, _ in net.named_parameters()}

    @no_grad()
    def assign(self, net: FeedForwardNet, saved: Mapping[str, Saved], path: Path) -> list[str]:
        """Copy in what was saved, and fill the rest. Returns the layers that were filled."""
        state, loaded, untrained = net.state_dict(), set(), []
        for builder in self._builders:
            if found := saved.get(builder.layer.name):
                with within(f"{found.path}: {label(builder.layer)}"):
                    arrays = _arrays(builder, found.blobs)
                for slot, array in zip(builder.slots, arrays, strict=True):
                    if slot.attribute:
                        name = f"{builder.name}.{slot.attribute}"
                        state[name].copy_(tensor(array.T if slot.is_transposed else array))
                        loaded.add(self.shared.get(name, name))
        for builder in self._builders:
            lacking = [x for x in _places(builder) if self.shared.get(x[0], x[0]) not in loaded]
            untrained += [builder.name] if lacking else []
            for name, slot, _ in lacking:
                if slot.filler is not None and name not in self.shared:
                    with within(f"{path}: {label(builder.layer)}"):
                        values = _filled(slot.filler, slot.shape)
                    state[name].copy_(values.t() if slot.is_transposed else values)
        return untrained


def _places(builder: Builder) -> Iterator[tuple[str, Slot, Fields]]:
    """The name, the slot and the `param` of each of a layer's tensors."""
    params = itertools.chain(builder.layer.param, itertools.repeat(Fields(SCHEMA.new("Param"))))
    for slot, param in zip(builder.slots, params, strict=False):
        if slot.attribute:
            yield f"{builder.name}.{slot.attribute}", slot, param


def _require_alike(name: str, first: Slot, second: Slot) -> None:
    if first.shape != second.shape:
        raise ValueError(f"it needs the shape {second.shape}, but {name!r} has {first.shape}")
    if first.is_transposed != second.is_transposed:
        raise ValueError(f"sharing {name!r} with and without transpose is not supported")


def _note_factors(factors: dict[str, float], param: Fields) -> None:
    for name in Multipliers._fields:
        value = getattr(param, name)
        if value < 0:
            raise ValueError(f"{name} must not be negative, but is {value}")
        if name in param and factors.setdefault(name, value) != value:
            raise ValueError(f"{param.name!r} is given the {name}s {factors[name]} and {value}")


def _arrays(builder: Builder, blobs: Sequence[Message]) -> list[Array]:
    if len(blobs) != len(builder.slots):
        raise ValueError(f"{len(blobs)} blobs are saved, but the layer has {len(builder.slots)}")
    arrays = []
    for slot, array in zip(builder.slots, map(array_of, blobs), strict=True):
        if _unpadded(array.shape) != _unpadded(slot.shape):
            raise ValueError(
                f"the saved blob has the shape {array.shape}, but the layer needs {slot.shape}; "
                "check the input's shape, or rename the layer to train it afresh"
            )
        arrays.append(array.reshape(slot.shape))
    if builder.layer.type == "BatchNorm":  # which saves two weighted sums, and their total weight
        factor = 1 / total if (total := arrays[2].item()) else 0.0
        arrays[:2] = [array * factor for array in arrays[:2]]
    return arrays


def _unpadded(shape: Sequence[int]) -> list[int]:
    """Legacy blobs always have four axes, the first of which may be padding."""
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _filled(filler: Fields, shape: tuple[int, ...]) -> Tensor:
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
