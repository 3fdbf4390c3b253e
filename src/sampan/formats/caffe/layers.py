"""Each type of Caffe's layers as entries of a FeedForwardNet.

`TRANSLATORS`, at the end, names the function that translates each type.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from sampan.core.trees import flatten
from sampan.formats.caffe.files import MAX_AXES
from sampan.formats.caffe.schema import SCHEMA, Fields
from sampan.ir import dtypes
from sampan.nn.net.layers import Form, build_layer, factory_of, trace_forms

MAX_WEIGHTS = 2**30  # in a network: 4 GiB, or eight times VGG's
MAX_ELEMENTWISE_WEIGHTS = 2**24  # of those; unlike the others, these take memory once declared
MAX_ELEMENTS = 2**31 - 1  # in a blob, as in Caffe
MAX_BLOBS = 1024  # bottoms, or tops, of a layer
MAX_LOCAL_SIZE = 255  # of LRN, whose every neighbour is a term of its own

Shape: TypeAlias = tuple[int, ...]

# Caffe's averages are weighted means of the batches so far, but ours start from 0 and 1. At its
# usual rate of 0.001, an untrained layer would take thousands of steps to forget those.
_FRESH_MOMENTUM = 0.1


class Slot(NamedTuple):
    """The place of one of a layer's blobs of weights."""

    attribute: str  # of the module, or empty if it has no use for the blob
    shape: Shape  # in Caffe
    filler: Fields | None  # without one, the module's own initial value stands
    is_transposed: bool = False


@dataclass
class WeightCount:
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
class Builder:
    """Collects the entries of a FeedForwardNet that one of Caffe's layers becomes.

    A translator adds entries to it, and returns the names of the values for the layer's tops.
    """

    layer: Fields
    name: str
    bottoms: list[str]
    forms: dict[str, Form]  # of all the network's values so far
    weight_count: WeightCount  # likewise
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
        self.weight_count.add(self.layer.type, sum(math.prod(slot.shape) for slot in slots))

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
    translate: Callable[[Builder, Any], list[str]]  # is given the fields of `group`
    group: str | None = None
    bottoms: range = range(1, 2)


def form_of(shape: Shape) -> Form:
    require_fair_blob(shape)
    return Form((shape, shape), dtypes.float32)


def require_fair_blob(shape: Shape) -> None:
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(
            f"a blob would have the shape {shape[: MAX_AXES + 1]}, but must have "
            f"from 1 to {MAX_ELEMENTS:,} elements on at most {MAX_AXES} axes"
        )


def _like(kind: str, group: str | None = None, **fields: str) -> Translator:
    """For a layer that `nn` has too. `fields` names Caffe's field for each of its settings."""

    def translate(builder: Builder, given: Any) -> list[str]:
        settings = {name: getattr(given, field) for name, field in fields.items()}
        return builder.add(kind, builder.bottoms, **settings)

    return Translator(translate, group)


def _relu(builder: Builder, given: Fields) -> list[str]:
    if given.negative_slope:
        return builder.add("LeakyReLU", builder.bottoms, negative_slope=given.negative_slope)
    return builder.add("ReLU", builder.bottoms)


def _swish(builder: Builder, given: Fields) -> list[str]:
    gates = builder.add("Sigmoid", _times(builder, builder.bottoms, given.beta))
    return builder.add("Combine", builder.bottoms + gates, operation="product")


def _absolute(builder: Builder, _: None) -> list[str]:
    return builder.add("Elementwise", builder.bottoms, function="abs")


def _exp(builder: Builder, given: Fields) -> list[str]:
    rate = _log_of_base(given)
    terms = {"scale": rate * given.scale, "shift": rate * given.shift}
    return builder.add("Elementwise", builder.bottoms, function="exp", **terms)


def _log(builder: Builder, given: Fields) -> list[str]:
    if given.base == 1:
        raise ValueError("there is no logarithm to the base 1")
    terms = {"scale": given.scale, "shift": given.shift}
    natural = builder.add("Elementwise", builder.bottoms, function="log", **terms)
    return _times(builder, natural, 1 / _log_of_base(given))


def _threshold(builder: Builder, given: Fields) -> list[str]:
    return builder.add("Elementwise", builder.bottoms, function="step", shift=-given.threshold)


def _clip(builder: Builder, given: Fields) -> list[str]:
    if "min" not in given or "max" not in given:
        raise ValueError("it needs min and max")
    return builder.add("Hardtanh", builder.bottoms, min_val=given.min, max_val=given.max)


def _eltwise(builder: Builder, given: Fields) -> list[str]:
    if given.operation != "SUM":
        if given.coeff:
            raise ValueError(f"coeff applies to SUM, not to {given.operation}")
        operation = "product" if given.operation == "PROD" else "max"
        return builder.add("Combine", builder.bottoms, operation=operation)
    factors = given.coeff or [1] * len(builder.bottoms)
    if len(factors) != len(builder.bottoms):
        raise ValueError(f"coeff is given {len(factors)} times for {len(builder.bottoms)} bottoms")
    terms = [
        _times(builder, [x], factor)[0] for x, factor in zip(builder.bottoms, factors, strict=True)
    ]
    return builder.add("Add", terms)


def _mean_variance_norm(builder: Builder, given: Fields) -> list[str]:
    axes = list(range(builder.axis(1 if given.across_channels else 2), len(builder.shape)))
    return builder.add(
        "Standardize", builder.bottoms, dim=axes, divide=given.normalize_variance, eps=given.eps
    )


def _reduction(builder: Builder, given: Fields) -> list[str]:
    terms, axes = builder.bottoms, list(range(builder.axis(given.axis), len(builder.shape)))
    if given.operation == "ASUM":
        terms = builder.add("Elementwise", terms, function="abs")
    if given.operation == "SUMSQ":
        terms = builder.add("Elementwise", terms, power=2)
    operation = "mean" if given.operation == "MEAN" else "sum"
    return _times(builder, builder.add("Reduce", terms, operation=operation, dim=axes), given.coeff)


def _argmax(builder: Builder, given: Fields) -> list[str]:
    has_axis = "axis" in given
    rows = (
        builder.bottoms if has_axis else builder.add("Reshape", builder.bottoms, shape=[0, 1, -1])
    )
    axis = builder.axis(given.axis) if has_axis else 2
    values, indices = builder.add("TopK", rows, k=given.top_k, dim=axis)
    if has_axis and given.out_max_val:
        return [values]
    found = builder.add("Elementwise", [indices])  # as floats, which all of Caffe's blobs are
    if has_axis:
        return found
    if given.out_max_val:
        found = builder.add("Concat", [*found, values], dim=1)
    # (batch, 1 or 2, top_k), and then axes of size 1 until there are as many as the bottom has
    return builder.add("Reshape", found, shape=[0, 0, 0, *[1] * (len(builder.shape) - 3)])


def _concat(builder: Builder, given: Fields) -> list[str]:
    return builder.add(
        "Concat", builder.bottoms, dim=builder.axis(given.either("axis", "concat_dim"))
    )


def _slice(builder: Builder, given: Fields) -> list[str]:
    axis = builder.axis(given.either("axis", "slice_dim"))
    size, count = builder.shape[axis], len(builder.layer.top)
    if not given.slice_point and size % count:
        raise ValueError(f"{size} does not divide among {count} tops; give slice_point")
    edges = [0, *(given.slice_point or range(size // count, size, size // count)), size]
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    if len(sizes) != count or min(sizes) < 1:
        raise ValueError(f"for {count} tops, {count - 1} slice_points must rise within {size}")
    return builder.add("Split", builder.bottoms, split_size=sizes, dim=axis)


def _split(builder: Builder, _: None) -> list[str]:
    return [builder.add("Identity", builder.bottoms)[0] for _ in builder.layer.top]


def _flatten(builder: Builder, given: Fields) -> list[str]:
    start, end = builder.axis(given.axis), builder.axis(given.end_axis)
    return builder.add("Flatten", builder.bottoms, start_dim=start, end_dim=end)


def _reshape(builder: Builder, given: Fields) -> list[str]:
    rank, shape = len(builder.shape), given.shape.dim
    start = given.axis if given.axis >= 0 else rank + given.axis + 1  # -1 is after the last axis
    stop = rank if given.num_axes == -1 else start + given.num_axes
    if not 0 <= start <= stop <= rank:
        raise ValueError(f"axis {given.axis} and num_axes {given.num_axes} leave {builder.shape}")
    if len(shape) > MAX_AXES:
        raise ValueError(f"its shape has over {MAX_AXES} axes")
    return builder.add("Reshape", builder.bottoms, shape=shape, start=start, stop=stop)


def _crop(builder: Builder, given: Fields) -> list[str]:
    count, offsets = len(builder.shape) - builder.axis(given.axis), given.offset or [0]
    if len(offsets) not in (1, count):
        raise ValueError(f"offset is given {len(offsets)} times for {count} cropped axes")
    if len(builder.shape_of(builder.bottoms[1])) != len(builder.shape):
        raise ValueError("its bottoms must have the same number of axes")
    return builder.add("Crop", builder.bottoms, offsets=offsets * (count // len(offsets)))


def _tile(builder: Builder, given: Fields) -> list[str]:
    if given.tiles < 1:
        raise ValueError(f"tiles must be positive, not {given.tiles}")
    return builder.add("Repeat", builder.bottoms, count=given.tiles, dim=builder.axis(given.axis))


def _inner_product(builder: Builder, given: Fields) -> list[str]:
    axis, rows = builder.axis(given.axis), builder.bottoms
    if axis < len(builder.shape) - 1:
        rows = builder.add("Flatten", rows, start_dim=axis)
    inputs, outputs = math.prod(builder.shape[axis:]), given.num_output
    shape = (inputs, outputs) if given.transpose else (outputs, inputs)
    _learn_filters(builder, given, shape, given.transpose)
    return builder.add(
        "Linear", rows, out_features=outputs, in_features=inputs, bias=given.bias_term
    )


def _batch_norm(builder: Builder, given: Fields) -> list[str]:
    kind = "BatchNorm2d" if len(builder.shape) == 4 else "BatchNorm1d"
    if not 0 <= given.moving_average_fraction <= 1:
        raise ValueError("moving_average_fraction must be from 0 to 1")
    momentum = round(1 - given.moving_average_fraction, 9)
    # In the training phase `false` is the usual behaviour, whose averages are for testing later.
    tracks = given.use_global_stats or "use_global_stats" not in given or builder.phase == "TRAIN"
    channels = (builder.shape[builder.axis(1)],)
    names = ["running_mean", "running_var"] if tracks else ["", ""]
    builder.learn(*(Slot(name, channels, None) for name in names), Slot("", (1,), None))
    return builder.add(
        kind,
        builder.bottoms,
        eps=given.eps,
        momentum=momentum if builder.is_trained else max(momentum, _FRESH_MOMENTUM),
        affine=False,
        track_running_stats=tracks,
        frozen=given.use_global_stats,
    )


def _scale(builder: Builder, given: Fields) -> list[str]:
    values, slots = builder.bottoms, []
    if len(values) == 2:
        shape = builder.shape_of(values[1])
        values = builder.add("Combine", values, operation="product", dim=given.axis)
    else:
        shape = _covered(builder, given)
        slots.append(Slot("weight", shape, given.get("filler")))
    if given.bias_term:
        slots.append(Slot("bias", shape, given.bias_filler))
    return _affine(builder, values, given.axis, slots) if slots else values


def _bias(builder: Builder, given: Fields) -> list[str]:
    if len(builder.bottoms) == 2:
        return builder.add("Combine", builder.bottoms, operation="sum", dim=given.axis)
    slot = Slot("bias", _covered(builder, given), given.filler)
    return _affine(builder, builder.bottoms, given.axis, [slot])


def _prelu(builder: Builder, given: Fields) -> list[str]:
    count = 1 if given.channel_shared else builder.shape[builder.axis(1)]
    builder.learn(Slot("weight", (count,), given.get("filler")))
    return builder.add("PReLU", builder.bottoms, num_parameters=count)


def _convolution(builder: Builder, given: Fields) -> list[str]:
    axes = len(builder.shape) - 2
    if axes not in (1, 2) or builder.axis(given.axis) != 1:
        raise ValueError(
            f"only one or two spatial axes after axis 1 are supported, not axis {given.axis} "
            f"of shape {builder.shape}"
        )
    kernel = _per_axis(given, "kernel_size", axes, None)
    is_transposed = builder.layer.type == "Deconvolution"
    inputs, outputs = builder.shape[1], given.num_output
    whole, grouped = (inputs, outputs) if is_transposed else (outputs, inputs)
    _learn_filters(builder, given, (whole, grouped // max(given.group, 1), *kernel))
    return builder.add(
        f"ConvTranspose{axes}d" if is_transposed else f"Conv{axes}d",
        builder.bottoms,
        in_channels=inputs,
        out_channels=outputs,
        kernel_size=kernel,
        stride=_per_axis(given, "stride", axes, 1),
        padding=_per_axis(given, "pad", axes, 0),
        dilation=_per_axis(given, "dilation", axes, 1),
        groups=given.group,
        bias=given.bias_term,
    )


def _pooling(builder: Builder, given: Fields) -> list[str]:
    _require_images(builder)
    if given.pool == "STOCHASTIC":
        raise ValueError("STOCHASTIC pooling is not supported")
    kind = "MaxPool2d" if given.pool == "MAX" else "AvgPool2d"
    stride, padding = _per_axis(given, "stride", 2, 1), _per_axis(given, "pad", 2, 0)
    if given.global_pooling:
        has_kernel = any(name.startswith("kernel") for name in given.given())
        if has_kernel or stride != [1, 1] or any(padding):
            raise ValueError("global_pooling takes no kernel, stride or pad")
        return builder.add(f"Adaptive{kind}", builder.bottoms, output_size=1)
    kernel = _per_axis(given, "kernel_size", 2, None)
    rounds_up = given.either("round_mode", "ceil_mode") in ("CEIL", True)
    window = {"kernel_size": kernel, "stride": stride, "padding": padding}
    results = builder.add(kind, builder.bottoms, **window, ceil_mode=rounds_up)
    # Caffe drops a last window that starts outside only if there is padding. Otherwise it keeps
    # it, empty, and gives -FLT_MAX or NaN there.
    for size, taps, step in zip(builder.shape[2:], kernel, stride, strict=True):
        if rounds_up and not any(padding) and -((taps - size) // step) * step >= size:
            raise ValueError(
                f"with size {size}, kernel {taps} and stride {step}, its last window would be "
                "empty; add round_mode: FLOOR"
            )
    return results


def _response_norm(builder: Builder, given: Fields) -> list[str]:
    _require_images(builder)
    size, alpha, beta = given.local_size, given.alpha, given.beta
    if size % 2 == 0 or size > MAX_LOCAL_SIZE:
        raise ValueError(f"local_size must be odd and at most {MAX_LOCAL_SIZE}, not {size}")
    if given.norm_region == "ACROSS_CHANNELS":
        return builder.add(
            "LocalResponseNorm", builder.bottoms, size=size, alpha=alpha, beta=beta, k=given.k
        )
    squares = builder.add("Elementwise", builder.bottoms, power=2)
    means = builder.add("AvgPool2d", squares, kernel_size=size, stride=1, padding=size // 2)
    factors = builder.add("Elementwise", means, scale=alpha, shift=1, power=-beta)  # Caffe omits k
    return builder.add("Combine", builder.bottoms + factors, operation="product")


def _sizes(form: Form) -> Shape:
    return form.shapes[0]


def _log_of_base(given: Fields) -> float:
    if given.base <= 0 and given.base != -1:
        raise ValueError(f"base must be positive, or -1 for e, not {given.base}")
    return 1.0 if given.base == -1 else math.log(given.base)


def _times(builder: Builder, values: list[str], factor: float) -> list[str]:
    return values if factor == 1 else builder.add("Elementwise", values, scale=factor)


def _learn_filters(
    builder: Builder, given: Fields, shape: Shape, is_transposed: bool = False
) -> None:
    """Declare the weight and any bias of a layer that has `num_output` filters."""
    # Definitions for deployment have no filler, and Caffe's default, zero, could never be trained.
    filler = given.get("weight_filler", Fields(SCHEMA.new("Filler", type="xavier")))
    bias = [Slot("bias", (given.num_output,), given.bias_filler)] if given.bias_term else []
    builder.learn(Slot("weight", shape, filler, is_transposed), *bias)


def _covered(builder: Builder, given: Fields) -> tuple[int, ...]:
    """The sizes of the `num_axes` axes from `axis` on."""
    rest = builder.shape[builder.axis(given.axis) :]
    if not -1 <= given.num_axes <= len(rest):
        raise ValueError(f"num_axes must be from -1 to {len(rest)}, not {given.num_axes}")
    return rest if given.num_axes == -1 else rest[: given.num_axes]


def _affine(builder: Builder, inputs: list[str], axis: int, slots: list[Slot]) -> list[str]:
    builder.learn(*slots)
    terms = {name: any(slot.attribute == name for slot in slots) for name in ("weight", "bias")}
    return builder.add("Affine", inputs, shape=list(slots[0].shape), dim=axis, **terms)


def _require_images(builder: Builder) -> None:
    if len(builder.shape) != 4:
        raise ValueError(
            f"its bottom must be (batch, channels, height, width), not {builder.shape}"
        )


def _per_axis(given: Fields, name: str, axes: int, default: int | None) -> list[int]:
    """A setting that is given once, once for each axis, or as NAME_h and NAME_w."""
    pair = [name.removesuffix("_size") + suffix for suffix in ("_h", "_w")]
    if any(part in given for part in pair):
        if name in given or axes != 2:
            raise ValueError(f"give {name} or, for two axes, {' and '.join(pair)}; not both")
        return [getattr(given, part) for part in pair]
    if (value := given.get(name, default)) is None:
        raise ValueError(f"it needs {name}")
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, axes):
        raise ValueError(f"{name} is given {len(values)} times for {axes} spatial axes")
    return values * (axes // len(values))


TRANSLATORS = {
    "AbsVal": Translator(_absolute),
    "ArgMax": Translator(_argmax, "argmax_param"),
    "BNLL": _like("Softplus"),
    "BatchNorm": Translator(_batch_norm, "batch_norm_param"),
    "Bias": Translator(_bias, "bias_param", range(1, 3)),
    "Clip": Translator(_clip, "clip_param"),
    "Concat": Translator(_concat, "concat_param", range(1, MAX_BLOBS + 1)),
    "Convolution": Translator(_convolution, "convolution_param"),
    "Crop": Translator(_crop, "crop_param", range(2, 3)),
    "Deconvolution": Translator(_convolution, "convolution_param"),
    "Dropout": _like("Dropout", "dropout_param", p="dropout_ratio"),
    "ELU": _like("ELU", "elu_param", alpha="alpha"),
    "Eltwise": Translator(_eltwise, "eltwise_param", range(2, MAX_BLOBS + 1)),
    "Exp": Translator(_exp, "exp_param"),
    "Flatten": Translator(_flatten, "flatten_param"),
    "InnerProduct": Translator(_inner_product, "inner_product_param"),
    "LRN": Translator(_response_norm, "lrn_param"),
    "Log": Translator(_log, "log_param"),
    "MVN": Translator(_mean_variance_norm, "mvn_param"),
    "PReLU": Translator(_prelu, "prelu_param"),
    "Pooling": Translator(_pooling, "pooling_param"),
    "Power": _like("Elementwise", "power_param", scale="scale", shift="shift", power="power"),
    "ReLU": Translator(_relu, "relu_param"),
    "Reduction": Translator(_reduction, "reduction_param"),
    "Reshape": Translator(_reshape, "reshape_param"),
    "Scale": Translator(_scale, "scale_param", range(1, 3)),
    "Sigmoid": _like("Sigmoid", "sigmoid_param"),
    "Slice": Translator(_slice, "slice_param"),
    "Softmax": _like("Softmax", "softmax_param", dim="axis"),
    "Split": Translator(_split),
    "Swish": Translator(_swish, "swish_param"),
    "TanH": _like("Tanh", "tanh_param"),
    "Threshold": Translator(_threshold, "threshold_param"),
    "Tile": Translator(_tile, "tile_param"),
}
