"""A Caffe definition and its weights, as a network with all that they say about using it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from sampan.activity import Activity, doing
from sampan.core.tensor import Tensor
from sampan.formats.caffe.files import FilePath, is_binary, read_net
from sampan.formats.caffe.layers import MAX_BLOBS, TRANSLATORS, Builder, Shape, WeightCount, form_of
from sampan.formats.caffe.losses import KINDS, Loss, read_loss
from sampan.formats.caffe.schema import Fields, label
from sampan.formats.caffe.sources import GROUPS, Source, Transform, complete_shape, read_sources
from sampan.formats.caffe.weights import Multipliers, Saved, Weights, saved_in
from sampan.nn import FeedForwardNet
from sampan.nn.parameter import uninitialized
from sampan.untrusted import hint, within

InputShape: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]] | None

_PASSIVE = ("Accuracy", "Silence")  # which add nothing to the results or to the objective


@dataclass(frozen=True)
class Model:
    """The network leaves out data, loss and accuracy layers. What they say is beside it."""

    net: FeedForwardNet
    name: str
    input_shapes: dict[str, Shape]  # of one example, as defined, even where the axes are open
    batch_size: int | None
    transform: Transform | None  # of the first input, if a data layer gives it
    losses: tuple[Loss, ...]
    multipliers: dict[str, Multipliers]  # for each of `net.named_parameters()`
    untrained: tuple[str, ...]  # the layers whose weights came from fillers

    def loss(self, /, **blobs: Tensor) -> Tensor:
        """The weighted sum of the losses, given the data's blobs: `loss(data=x, label=y)`."""
        if not self.losses:
            raise ValueError("the definition has no loss layer")
        read = dict.fromkeys(name for loss in self.losses for name in loss.inputs)
        computed = [x for x in read if x in self.net.shapes() and x not in self.input_shapes]
        needed = [name for name in self.input_shapes | read if name not in computed]
        if blobs.keys() != set(needed):
            raise TypeError(f"loss: needs the blobs {needed}, but got {list(blobs)}")
        results = self.net(outputs=computed, **{name: blobs[name] for name in self.input_shapes})
        blobs |= zip(computed, results, strict=True)
        terms = [loss(*(blobs[x] for x in loss.inputs)) * loss.weight for loss in self.losses]
        return sum(terms[1:], terms[0])


def load(
    prototxt: FilePath,
    caffemodel: FilePath | None = None,
    *,
    input_shape: InputShape = None,
    phase: str | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    strict: bool = True,
) -> FeedForwardNet:
    """The network of `read_model`. Unless `strict`, a caffemodel may lack some layers' weights."""
    model = read_model(
        prototxt, caffemodel, input_shape=input_shape, phase=phase, level=level, stages=stages
    )
    if strict and model.untrained and (caffemodel or is_binary(Path(prototxt))):
        names = ", ".join(map(repr, model.untrained))
        raise ValueError(
            f"{caffemodel or prototxt} has no weights for {names}, so the outputs would be random; "
            "to train them afresh, give strict=False"
        )
    return model.net


@doing(Activity.STORING)
def read_model(
    prototxt: FilePath,
    caffemodel: FilePath | None = None,
    *,
    input_shape: InputShape = None,
    phase: str | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
) -> Model:
    """Read a definition, which may be that inside a `.caffemodel`, and its weights.

    `input_shape` is one example's, for the first input or by name. `phase` ("train" or "test"),
    `level` and `stages` choose among the layers, and `phase` is also the network's mode.
    """
    if phase not in (None, "train", "test"):
        raise ValueError(f"phase must be 'train' or 'test', not {phase!r}")
    if isinstance(stages, str):
        raise TypeError(f"stages must be a list of names, not {stages!r}")
    path = Path(prototxt)
    message = read_net(path)
    saved = saved_in(message, path)
    trained = Path(caffemodel) if caffemodel else None
    offered = saved_in(read_net(trained, only_weights=True), trained) if trained else {}
    saved |= offered
    with uninitialized(), within(path):
        definition = Fields(message)
        name, state = definition.name, definition.state
        phase = (phase or state.phase).upper()
        layers = list(map(Fields, message.layer))
        for legacy in message.layers:
            Fields(legacy)  # refuses unknown fields, which `layers` no longer have
        if not is_binary(path):  # a caffemodel holds just the layers that were in use
            rules = phase, state.level if level is None else level, [*state.stage, *stages]
            layers = [layer for layer in layers if _is_included(layer, *rules)]
            _require_dropout_in(phase, layers)
        for layer in layers:
            _require_known(layer)
        sources = read_sources(definition, layers, path.parent)
        shapes = _input_shapes(sources, layers, input_shape, saved)
        batched = {x: (sources[x].batch_size or 1, *shape) for x, shape in shapes.items()}
        translated = _Graph(layers, sources, batched, phase, saved)
        weights = Weights(translated.builders)
        net = translated.network(weights.shared)
    learners = [builder.layer.name for builder in translated.builders if builder.slots]
    if caffemodel and learners and offered.keys().isdisjoint(learners):
        raise ValueError(f"{caffemodel} has weights for none of the layers of {path}")
    untrained = weights.assign(net, saved, path)
    multipliers = weights.multipliers(net)
    for key, parameter in net.named_parameters():
        parameter.requires_grad_(multipliers[key].lr_mult > 0)
    first = sources[next(iter(shapes))]
    return Model(
        net.train(phase == "TRAIN"),
        name,
        shapes,
        first.batch_size,
        first.transform,
        tuple(translated.losses),
        multipliers,
        tuple(untrained),
    )


def _input_shapes(
    sources: Mapping[str, Source], layers: list[Fields], given: Any, saved: Mapping[str, Saved]
) -> dict[str, Shape]:
    """One example's shape for each blob that the network reads, which labels seldom are."""
    readers: dict[str, list[Fields]] = {}
    for layer in layers:
        for blob in layer.bottom if layer.type in TRANSLATORS else []:
            readers.setdefault(blob, []).append(layer)
    names = [name for name in sources if name in readers]
    if not isinstance(given, Mapping):
        given = {} if given is None else dict.fromkeys(names[:1], given)
    for name, shape in given.items():
        if name not in names:
            raise ValueError(f"input_shape names {name!r}, which is no input{hint(name, names)}")
        if not isinstance(shape, Sequence) or not all(type(n) is int and n > 0 for n in shape):
            raise ValueError(f"input_shape must be sizes such as (3, 32, 32), not {shape!r}")
    return {
        name: tuple(given[name])
        if name in given
        else complete_shape(name, sources[name], readers[name], saved)
        for name in names
    }


def _require_dropout_in(phase: str, layers: Sequence[Fields]) -> None:
    """Not for a caffemodel, where Caffe notes in every layer the phase that it was saved in."""
    for layer in layers:
        if layer.type == "Dropout" and layer.get("phase", phase) != phase:
            raise ValueError(
                f"{label(layer)} has a phase of its own, but dropout follows the network's mode; "
                "remove the field, and call train() or eval() on that layer"
            )


def _is_included(layer: Fields, phase: str, level: int, stages: Collection[str]) -> bool:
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


def _require_known(layer: Fields) -> None:
    known = sorted([*TRANSLATORS, *KINDS, *GROUPS, *_PASSIVE])
    if layer.type not in known:
        raise ValueError(
            f"{label(layer)} is of a type that is not supported{hint(layer.type, known)}"
        )


class _Graph:
    """Caffe's layers, in order, as the description of a FeedForwardNet and a list of losses.

    Blobs may be overwritten in place, but a network's values may not. So a blob's name goes to its
    last value, as Caffe would show it, and BLOB@LAYER to those before.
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
        self.builders: list[Builder] = []
        self.losses: list[Loss] = []
        self._shapes, self._phase, self._trained = shapes, phase, trained
        self._forms = {name: form_of(shape) for name, shape in shapes.items()}
        self._values = {name: name for name in blobs}  # the latest of each blob
        self._last_writers = {
            top: layer for layer in layers for top in layer.top if top not in self._values
        }
        self._unread: dict[str, None] = {}  # a set that keeps its order
        self._names: Counter[str] = Counter()
        self._weight_count = WeightCount()
        self._taken = {*blobs, *self._last_writers, *(layer.name for layer in layers)}
        for layer in layers:
            with within(label(layer)):
                self._add(layer)
        if not self._unread:
            raise ValueError("it has no layer that computes an output")

    def network(self, shared: Mapping[str, str]) -> FeedForwardNet:
        """With as many open axes as the layers allow: batch, height and width; batch; or none."""
        entries = [entry for builder in self.builders for entry in builder.entries]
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
        if layer.type in GROUPS:
            return
        if max(len(layer.bottom), len(layer.top)) > MAX_BLOBS:
            raise ValueError(f"a layer may have {MAX_BLOBS} bottoms, and as many tops")
        bottoms = list(map(self._latest, layer.bottom))
        for bottom, propagates in zip(bottoms, layer.propagate_down, strict=False):
            if not propagates and bottom in self._forms and bottom not in self._shapes:
                raise ValueError("propagate_down: false is supported only for data")
        if layer.type in KINDS:
            self._count(read_loss(layer, bottoms))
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
        builder = Builder(
            layer, name, bottoms, self._forms, self._weight_count, self._taken, phase, is_trained
        )
        results = translate(builder, getattr(layer, group) if group else None)
        tops = [self._write(layer, name, position) for position in range(len(layer.top))]
        builder.finish(results, tops)
        if len(layer.param) > len(builder.slots):
            raise ValueError(f"it has {len(layer.param)} params for {len(builder.slots)} blobs")
        if len(layer.loss_weight) not in (0, len(tops)):
            raise ValueError("loss_weight must be given once for each top")
        self.builders.append(builder)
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
