"""A network's weights: their values, which layers share them, and how fast each learns."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sampan.core.autograd import no_grad
from sampan.core.tensor.creation import tensor
from sampan.formats.caffe.draft import Draft, Slot
from sampan.formats.caffe.fields import Fields, label
from sampan.formats.caffe.files import Array, array_of
from sampan.formats.caffe.fillers import filled
from sampan.formats.caffe.schema import SCHEMA
from sampan.formats.messages import Message
from sampan.nn import FeedForwardNet
from sampan.untrusted import within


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

    def __init__(self, drafts: Sequence[Draft]) -> None:
        self._drafts = [draft for draft in drafts if draft.slots]
        for name, count in Counter(draft.layer.name for draft in self._drafts).items():
            if count > 1:
                raise ValueError(f"{count} layers with weights are named {name!r}; rename them")
        self.shared: dict[str, str] = {}
        owners: dict[str, tuple[str, Slot]] = {}
        factors: dict[str, dict[str, float]] = {}
        for draft in self._drafts:
            with within(label(draft.layer)):
                for name, slot, param in _places(draft):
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
        for draft in self._drafts:
            if found := saved.get(draft.layer.name):
                with within(f"{found.path}: {label(draft.layer)}"):
                    arrays = _arrays(draft, found.blobs)
                for slot, array in zip(draft.slots, arrays, strict=True):
                    if slot.attribute:
                        name = f"{draft.name}.{slot.attribute}"
                        state[name].copy_(tensor(array.T if slot.is_transposed else array))
                        loaded.add(self.shared.get(name, name))
        for draft in self._drafts:
            lacking = [x for x in _places(draft) if self.shared.get(x[0], x[0]) not in loaded]
            untrained += [draft.name] if lacking else []
            for name, slot, _ in lacking:
                if slot.filler is not None and name not in self.shared:
                    with within(f"{path}: {label(draft.layer)}"):
                        values = filled(slot.filler, slot.shape)
                    state[name].copy_(values.t() if slot.is_transposed else values)
        return untrained


def _places(draft: Draft) -> Iterator[tuple[str, Slot, Fields]]:
    """The name, the slot and the `param` of each of a layer's tensors."""
    params = itertools.chain(draft.layer.param, itertools.repeat(Fields(SCHEMA.new("Param"))))
    for slot, param in zip(draft.slots, params, strict=False):
        if slot.attribute:
            yield f"{draft.name}.{slot.attribute}", slot, param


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


def _arrays(draft: Draft, blobs: Sequence[Message]) -> list[Array]:
    if len(blobs) != len(draft.slots):
        raise ValueError(f"{len(blobs)} blobs are saved, but the layer has {len(draft.slots)}")
    arrays = []
    for slot, array in zip(draft.slots, map(array_of, blobs), strict=True):
        if _unpadded(array.shape) != _unpadded(slot.shape):
            raise ValueError(
                f"the saved blob has the shape {array.shape}, but the layer needs {slot.shape}; "
                "check the input's shape, or rename the layer to train it afresh"
            )
        arrays.append(array.reshape(slot.shape))
    if draft.layer.type == "BatchNorm":  # which saves two weighted sums, and their total weight
        factor = 1 / total if (total := arrays[2].item()) else 0.0
        arrays[:2] = [array * factor for array in arrays[:2]]
    return arrays


def _unpadded(shape: Sequence[int]) -> list[int]:
    """Legacy blobs always have four axes, the first of which may be padding."""
    return list(itertools.dropwhile(lambda size: size == 1, shape))
