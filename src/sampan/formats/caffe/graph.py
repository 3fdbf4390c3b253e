"""Caffe's layers, in order, as the description of a FeedForwardNet and a list of losses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from sampan.formats.caffe import arithmetic, learning, losses, shaping, sources, windows
from sampan.formats.caffe.draft import MAX_BLOBS, Draft, Shape, Tally, form_of
from sampan.formats.caffe.fields import Fields, label
from sampan.formats.caffe.losses import Loss
from sampan.nn import FeedForwardNet
from sampan.untrusted import hint, within

TRANSLATORS = (
    arithmetic.TRANSLATORS | learning.TRANSLATORS | shaping.TRANSLATORS | windows.TRANSLATORS
)
_PASSIVE = ("Accuracy", "Silence")  # which add nothing to the results or to the objective


def is_included(layer: Fields, phase: str, level: int, stages: Collection[str]) -> bool:
    def holds(rule: Fields) -> bool:
        return (
            ("phase" not in rule or rule.phase == phase)
            and ("min_level" not in rule or level >= rule.min_level)
            and ("max_level" not in rule or level <= rule.max_level)
            and all(stage in stages for stage in rule.stage)
            and not any(stage in stages for stage in rule.not_stage)
        )

    if layer.include and layer.exclude:
        raise ValueError(f"{label(layer)} has both include and exclude")
    return any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))


def require_known(layer: Fields) -> None:
    known = sorted([*TRANSLATORS, *losses.KINDS, *sources.GROUPS, *_PASSIVE])
    if layer.type not in known:
        raise ValueError(
            f"{label(layer)} is of a type that is not supported{hint(layer.type, known)}"
        )


class Graph:
    """Blobs may be overwritten in place, but a network's values may not.

    So a blob's name goes to its last value, as Caffe would show it, and BLOB@LAYER to those before.
    """

    def __init__(
        self,
        layers: Sequence[Fields],
        blobs: Collection[str],
        shapes: Mapping[str, Shape],
        phase: str,
        trained: Container[str],
    ) -> None:
        """`blobs` are all that come in, and `shapes` are for those that the network reads."""
        self.drafts: list[Draft] = []
        self.losses: list[Loss] = []
        self._shapes, self._phase, self._trained = shapes, phase, trained
        self._forms = {name: form_of(shape) for name, shape in shapes.items()}
        self._values = {name: name for name in blobs}  # the latest of each blob
        self._last_writers = {
            top: layer for layer in layers for top in layer.top if top not in self._values
        }
        self._unread: dict[str, None] = {}  # a set that keeps its order
        self._names: Counter[str] = Counter()
        self._tally = Tally()
        self._taken = {*blobs, *self._last_writers, *(layer.name for layer in layers)}
        for layer in layers:
            with within(label(layer)):
                self._add(layer)
        if not self._unread:
            raise ValueError("it has no layer that computes an output")

    def network(self, shared: Mapping[str, str]) -> FeedForwardNet:
        """With as many open axes as the layers allow: batch, height and width; batch; or none."""
        entries = [entry for draft in self.drafts for entry in draft.entries]
        outputs = list(self._unread)

        def with_open(*axes: str) -> FeedForwardNet:
            chosen = outputs if len(outputs) > 1 else outputs[0]
            inputs = _inputs(self._shapes, axes)
            return FeedForwardNet(inputs, entries, chosen, shared=shared or None)

        for axes in (("batch", "height", "width"), ("batch",)):
            try:
                return with_open(*axes)
            except ValueError:  # some layer needs one of those sizes as it is
                continue
        return with_open()

    def _add(self, layer: Fields) -> None:
        if layer.type in sources.GROUPS:
            return
        if max(len(layer.bottom), len(layer.top)) > MAX_BLOBS:
            raise ValueError(f"a layer may have {MAX_BLOBS} bottoms, and as many tops")
        bottoms = list(map(self._latest, layer.bottom))
        for bottom, propagates in zip(bottoms, layer.propagate_down, strict=False):
            if not propagates and bottom in self._forms and bottom not in self._shapes:
                raise ValueError("propagate_down: false is supported only for data")
        if layer.type in losses.KINDS:
            self._count(losses.read_loss(layer, bottoms))
        elif layer.type in TRANSLATORS:
            self._translate(layer, bottoms)
        if layer.type in TRANSLATORS or layer.type == "Silence":
            for bottom in bottoms:
                self._unread.pop(bottom, None)

    def _latest(self, blob: str) -> str:
        if blob in self._values:
            return self._values[blob]
        writer = self._last_writers.get(blob)
        if writer is not None and writer.type not in TRANSLATORS:
            return blob  # which may be silenced, but is not computed
        raise ValueError(f"no earlier layer gives its bottom {blob!r}{hint(blob, self._values)}")

    def _translate(self, layer: Fields, bottoms: list[str]) -> None:
        translate, group, counts = TRANSLATORS[layer.type]
        layer.require_only([group] if group else [])
        if len(bottoms) not in counts or not layer.top:
            raise ValueError(f"{len(bottoms)} bottoms with {len(layer.top)} tops are not supported")
        for bottom in bottoms:
            if bottom not in self._forms:
                raise ValueError(f"reading {bottom!r}, a loss or an accuracy, is not supported")
        phase = layer.get("phase", self._phase)
        name = self._free_name(layer.name or layer.type)
        is_trained = layer.name in self._trained
        draft = Draft(
            layer, name, bottoms, self._forms, self._tally, self._taken, phase, is_trained
        )
        results = translate(draft, getattr(layer, group) if group else None)
        tops = [self._write(layer, name, position) for position in range(len(layer.top))]
        draft.finish(results, tops)
        if len(layer.param) > len(draft.slots):
            raise ValueError(f"it has {len(layer.param)} params for {len(draft.slots)} blobs")
        if len(layer.loss_weight) not in (0, len(tops)):
            raise ValueError("loss_weight must be given once for each top")
        self.drafts.append(draft)
        self._unread |= dict.fromkeys(tops)
        for top, weight in zip(tops, layer.loss_weight, strict=False):
            self._count(Loss(name, "Sum", (top,), weight))

    def _count(self, loss: Loss) -> None:
        for name in loss.inputs:
            if name not in self._forms and name not in self._values:
                raise ValueError(f"reading {name!r}, a loss or an accuracy, is not supported")
        if loss.weight:
            self.losses.append(loss)

    def _free_name(self, name: str) -> str:
        """Caffe lets layers have the same name."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def _write(self, layer: Fields, name: str, position: int) -> str:
        blob = layer.message.top[position]
        if blob in self._values and layer.bottom[position : position + 1] != [blob]:
            raise ValueError(f"its top {blob!r} comes from an earlier layer too")
        self._values[blob] = blob if self._last_writers.get(blob) is layer else f"{blob}@{name}"
        return self._values[blob]


def _inputs(shapes: Mapping[str, Shape], open_axes: Container[str]) -> list[dict[str, Any]]:
    """Axes with the same role and size are taken to stay equal, and so share a name."""
    first_sizes: dict[str, int] = {}

    def axis(role: str, size: int) -> int | str:
        if role not in open_axes:
            return size
        return role if first_sizes.setdefault(role, size) == size else f"{role} {size}"

    def roles(shape: Shape) -> list[str]:
        return ["batch", *(["", "height", "width"] if len(shape) == 4 else [""] * len(shape))]

    return [
        {"name": name, "shape": list(map(axis, roles(shape), shape))}
        for name, shape in shapes.items()
    ]
