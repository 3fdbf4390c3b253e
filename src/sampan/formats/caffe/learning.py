"""Translators for the layers with weights, other than convolution."""

from __future__ import annotations

import math

from sampan.formats.caffe.draft import Draft, Shape, Slot, Translator
from sampan.formats.caffe.fields import Fields
from sampan.formats.caffe.schema import SCHEMA

# Caffe's averages are weighted means of the batches so far, but ours start from 0 and 1. At its
# usual rate of 0.001, an untrained layer would take thousands of steps to forget those.
_FRESH_MOMENTUM = 0.1


def learn_filters(draft: Draft, given: Fields, shape: Shape, is_transposed: bool = False) -> None:
    """Declare the weight and any bias of a layer that has `num_output` filters."""
    # Definitions for deployment have no filler, and Caffe's default, zero, could never be trained.
    filler = given.get("weight_filler", Fields(SCHEMA.new("Filler", type="xavier")))
    bias = [Slot("bias", (given.num_output,), given.bias_filler)] if given.bias_term else []
    draft.learn(Slot("weight", shape, filler, is_transposed), *bias)


def _inner_product(draft: Draft, given: Fields) -> list[str]:
    axis, rows = draft.axis(given.axis), draft.bottoms
    if axis < len(draft.shape) - 1:
        rows = draft.add("Flatten", rows, start_dim=axis)
    inputs, outputs = math.prod(draft.shape[axis:]), given.num_output
    shape = (inputs, outputs) if given.transpose else (outputs, inputs)
    learn_filters(draft, given, shape, given.transpose)
    return draft.add("Linear", rows, out_features=outputs, in_features=inputs, bias=given.bias_term)


def _batch_norm(draft: Draft, given: Fields) -> list[str]:
    kind = "BatchNorm2d" if len(draft.shape) == 4 else "BatchNorm1d"
    if not 0 <= given.moving_average_fraction <= 1:
        raise ValueError("moving_average_fraction must be from 0 to 1")
    momentum = round(1 - given.moving_average_fraction, 9)
    # In the training phase `false` is the usual behaviour, whose averages are for testing later.
    tracks = given.use_global_stats or "use_global_stats" not in given or draft.phase == "TRAIN"
    channels = (draft.shape[draft.axis(1)],)
    names = ["running_mean", "running_var"] if tracks else ["", ""]
    draft.learn(*(Slot(name, channels, None) for name in names), Slot("", (1,), None))
    return draft.add(
        kind,
        draft.bottoms,
        eps=given.eps,
        momentum=momentum if draft.is_trained else max(momentum, _FRESH_MOMENTUM),
        affine=False,
        track_running_stats=tracks,
        frozen=given.use_global_stats,
    )


def _scale(draft: Draft, given: Fields) -> list[str]:
    values, slots = draft.bottoms, []
    if len(values) == 2:
        shape = draft.shape_of(values[1])
        values = draft.add("Combine", values, operation="product", dim=given.axis)
    else:
        shape = _covered(draft, given)
        slots.append(Slot("weight", shape, given.get("filler")))
    if given.bias_term:
        slots.append(Slot("bias", shape, given.bias_filler))
    return _affine(draft, values, given.axis, slots) if slots else values


def _bias(draft: Draft, given: Fields) -> list[str]:
    if len(draft.bottoms) == 2:
        return draft.add("Combine", draft.bottoms, operation="sum", dim=given.axis)
    slot = Slot("bias", _covered(draft, given), given.filler)
    return _affine(draft, draft.bottoms, given.axis, [slot])


def _covered(draft: Draft, given: Fields) -> tuple[int, ...]:
    """The sizes of the `num_axes` axes from `axis` on."""
    rest = draft.shape[draft.axis(given.axis) :]
    if not -1 <= given.num_axes <= len(rest):
        raise ValueError(f"num_axes must be from -1 to {len(rest)}, not {given.num_axes}")
    return rest if given.num_axes == -1 else rest[: given.num_axes]


def _affine(draft: Draft, inputs: list[str], axis: int, slots: list[Slot]) -> list[str]:
    draft.learn(*slots)
    terms = {name: any(slot.attribute == name for slot in slots) for name in ("weight", "bias")}
    return draft.add("Affine", inputs, shape=list(slots[0].shape), dim=axis, **terms)


def _prelu(draft: Draft, given: Fields) -> list[str]:
    count = 1 if given.channel_shared else draft.shape[draft.axis(1)]
    draft.learn(Slot("weight", (count,), given.get("filler")))
    return draft.add("PReLU", draft.bottoms, num_parameters=count)


TRANSLATORS = {
    "BatchNorm": Translator(_batch_norm, "batch_norm_param"),
    "Bias": Translator(_bias, "bias_param", range(1, 3)),
    "InnerProduct": Translator(_inner_product, "inner_product_param"),
    "PReLU": Translator(_prelu, "prelu_param"),
    "Scale": Translator(_scale, "scale_param", range(1, 3)),
}
