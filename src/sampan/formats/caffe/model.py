"""A Caffe definition and its weights, as a network with all that they say about using it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from sampan.activity import Activity, doing
from sampan.core.tensor import Tensor
from sampan.formats.caffe import graph
from sampan.formats.caffe.draft import Shape
from sampan.formats.caffe.fields import Fields, label
from sampan.formats.caffe.files import FilePath, is_binary, read_net
from sampan.formats.caffe.losses import Loss
from sampan.formats.caffe.sources import Source, Transform, complete_shape, read_sources
from sampan.formats.caffe.weights import Multipliers, Saved, Weights, saved_in
from sampan.nn import FeedForwardNet
from sampan.nn.parameter import uninitialized
from sampan.untrusted import hint, within

InputShape: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]] | None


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
            layers = [layer for layer in layers if graph.is_included(layer, *rules)]
            _require_dropout_in(phase, layers)
        for layer in layers:
            graph.require_known(layer)
        sources = read_sources(definition, layers, path.parent)
        shapes = _input_shapes(sources, layers, input_shape, saved)
        batched = {x: (sources[x].batch_size or 1, *shape) for x, shape in shapes.items()}
        translated = graph.Graph(layers, sources, batched, phase, saved)
        weights = Weights(translated.drafts)
        net = translated.network(weights.shared)
    learners = [draft.layer.name for draft in translated.drafts if draft.slots]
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
        for blob in layer.bottom if layer.type in graph.TRANSLATORS else []:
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
