"""One of Caffe's layers on its way to being entries of a FeedForwardNet."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from sampan.core.trees import flatten
from sampan.formats.caffe.fields import Fields
from sampan.formats.caffe.files import MAX_AXES
from sampan.ir import dtypes
from sampan.nn.net.layers import Form, build_layer, factory_of, trace_forms

MAX_WEIGHTS = 2**30  # in a network: 4 GiB, or eight times VGG's
MAX_ELEMENTWISE_WEIGHTS = 2**24  # of those; unlike the others, these take memory once declared
MAX_ELEMENTS = 2**31 - 1  # in a blob, as in Caffe
MAX_BLOBS = 1024  # bottoms, or tops, of a layer

Shape: TypeAlias = tuple[int, ...]


class Slot(NamedTuple):
    """The place of one of a layer's blobs of weights."""

    attribute: str  # of the module, or empty if it has no use for the blob
    shape: Shape  # in Caffe
    filler: Fields | None  # without one, the module's own initial value stands
    is_transposed: bool = False


@dataclass
class Tally:
    """Counts a network's weights, each before it is made."""

    weights: int = 0
    elementwise: int = 0

    def add(self, kind: str, count: int) -> None:
        self.weights += count
        if kind not in ("Convolution", "Deconvolution", "InnerProduct"):
            self.elementwise += count
        for total, limit, what in (
            (self.weights, MAX_WEIGHTS, "weights"),
            (self.elementwise, MAX_ELEMENTWISE_WEIGHTS, "elementwise weights"),
        ):
            if total > limit:
                raise ValueError(f"the network would have {total:,} {what}; the limit is {limit:,}")


@dataclass
class Draft:
    """A translator adds entries to it, and returns the names of the values for the layer's tops."""

    layer: Fields
    name: str
    bottoms: list[str]
    forms: dict[str, Form]  # of all the network's values so far
    tally: Tally  # likewise
    taken: Container[str]  # the definition's own names for blobs and layers
    phase: str
    is_trained: bool
    entries: list[dict[str, Any]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    _main: int = -1  # the entry that takes the layer's name

    @property
    def shape(self) -> Shape:
        """That of the first bottom."""
        return self.shape_of(self.bottoms[0])

    def shape_of(self, value: str) -> Shape:
        return _sizes(self.forms[value])

    def axis(self, axis: int) -> int:
        """An axis of the first bottom, counted from the front."""
        if not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"its bottom, of shape {self.shape}, has no axis {axis}")
        return axis % len(self.shape)

    def learn(self, *slots: Slot) -> None:
        """Declare the weights of the entry that is added next."""
        self.slots, self._main = list(slots), len(self.entries)
        self.tally.add(self.layer.type, sum(math.prod(slot.shape) for slot in slots))

    def add(self, kind: str, inputs: list[str], /, **settings: Any) -> list[str]:
        """Add a layer of `nn`, and return the names of its results."""
        forms = [self.forms[name] for name in inputs]
        try:
            shapes = list(map(_sizes, forms))
            module, _ = build_layer(factory_of(kind), settings, shapes)
            results = trace_forms(module, lambda xs: flatten(module(*xs))[0], forms)
        except (IndexError, TypeError) as error:
            raise ValueError(str(error)) from error
        name = self._unused(f"{self.name}:{len(self.entries)}")
        outputs = [name, *(self._unused(f"{name}:{number}") for number in range(1, len(results)))]
        for output, form in zip(outputs, results, strict=True):
            require_fair_blob(_sizes(form))
            self.forms[output] = form
        entry = {"name": name, "type": kind, "inputs": inputs, "outputs": outputs}
        self.entries.append(entry | settings)
        return outputs

    def finish(self, results: list[str], tops: list[str]) -> None:
        """Give Caffe's names to the entry that matters most, and to the results."""
        if len(results) != len(tops):
            raise ValueError(f"it has {len(tops)} tops, but gives {len(results)}")
        names = dict(zip(results, tops, strict=True))
        self.forms.update({top: self.forms[result] for result, top in names.items()})
        for entry in self.entries:
            entry["outputs"] = [names.get(output, output) for output in entry["outputs"]]
        self.entries[self._main]["name"] = self.name

    def _unused(self, name: str) -> str:
        """Definitions that were converted from TensorFlow have names such as "fc:0" too."""
        while name in self.taken or name in self.forms:
            name += "'"
        return name


class Translator(NamedTuple):
    translate: Callable[[Draft, Any], list[str]]  # is given the fields of `group`
    group: str | None = None
    bottoms: range = range(1, 2)


def form_of(shape: Shape) -> Form:
    require_fair_blob(shape)
    return Form((shape, shape), dtypes.float32)


def _sizes(form: Form) -> Shape:
    return form.shapes[0]


def require_fair_blob(shape: Shape) -> None:
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(
            f"a blob would have the shape {shape[: MAX_AXES + 1]}, but must have "
            f"from 1 to {MAX_ELEMENTS:,} elements on at most {MAX_AXES} axes"
        )
