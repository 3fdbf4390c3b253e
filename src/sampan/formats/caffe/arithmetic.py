"""Translators for the layers that compute without weights or windows."""

from __future__ import annotations

import math
from typing import Any

from sampan.formats.caffe.draft import MAX_BLOBS, Draft, Translator
from sampan.formats.caffe.fields import Fields


def _like(kind: str, group: str | None = None, **fields: str) -> Translator:
    """For a layer that `nn` has too. `fields` names Caffe's field for each of its settings."""

    def translate(draft: Draft, given: Any) -> list[str]:
        settings = {name: getattr(given, field) for name, field in fields.items()}
        return draft.add(kind, draft.bottoms, **settings)

    return Translator(translate, group)


def _relu(draft: Draft, given: Fields) -> list[str]:
    if given.negative_slope:
        return draft.add("LeakyReLU", draft.bottoms, negative_slope=given.negative_slope)
    return draft.add("ReLU", draft.bottoms)


def _swish(draft: Draft, given: Fields) -> list[str]:
    gates = draft.add("Sigmoid", _times(draft, draft.bottoms, given.beta))
    return draft.add("Combine", draft.bottoms + gates, operation="product")


def _absolute(draft: Draft, _: None) -> list[str]:
    return draft.add("Elementwise", draft.bottoms, function="abs")


def _exp(draft: Draft, given: Fields) -> list[str]:
    rate = _log_of_base(given)
    terms = {"scale": rate * given.scale, "shift": rate * given.shift}
    return draft.add("Elementwise", draft.bottoms, function="exp", **terms)


def _log(draft: Draft, given: Fields) -> list[str]:
    if given.base == 1:
        raise ValueError("there is no logarithm to the base 1")
    terms = {"scale": given.scale, "shift": given.shift}
    natural = draft.add("Elementwise", draft.bottoms, function="log", **terms)
    return _times(draft, natural, 1 / _log_of_base(given))


def _log_of_base(given: Fields) -> float:
    if given.base <= 0 and given.base != -1:
        raise ValueError(f"base must be positive, or -1 for e, not {given.base}")
    return 1.0 if given.base == -1 else math.log(given.base)


def _threshold(draft: Draft, given: Fields) -> list[str]:
    return draft.add("Elementwise", draft.bottoms, function="step", shift=-given.threshold)


def _clip(draft: Draft, given: Fields) -> list[str]:
    if "min" not in given or "max" not in given:
        raise ValueError("it needs min and max")
    return draft.add("Hardtanh", draft.bottoms, min_val=given.min, max_val=given.max)


def _eltwise(draft: Draft, given: Fields) -> list[str]:
    if given.operation != "SUM":
        if given.coeff:
            raise ValueError(f"coeff applies to SUM, not to {given.operation}")
        operation = "product" if given.operation == "PROD" else "max"
        return draft.add("Combine", draft.bottoms, operation=operation)
    factors = given.coeff or [1] * len(draft.bottoms)
    if len(factors) != len(draft.bottoms):
        raise ValueError(f"coeff is given {len(factors)} times for {len(draft.bottoms)} bottoms")
    terms = [
        _times(draft, [x], factor)[0] for x, factor in zip(draft.bottoms, factors, strict=True)
    ]
    return draft.add("Add", terms)


def _mean_variance_norm(draft: Draft, given: Fields) -> list[str]:
    axes = list(range(draft.axis(1 if given.across_channels else 2), len(draft.shape)))
    return draft.add(
        "Standardize", draft.bottoms, dim=axes, divide=given.normalize_variance, eps=given.eps
    )


def _reduction(draft: Draft, given: Fields) -> list[str]:
    terms, axes = draft.bottoms, list(range(draft.axis(given.axis), len(draft.shape)))
    if given.operation == "ASUM":
        terms = draft.add("Elementwise", terms, function="abs")
    if given.operation == "SUMSQ":
        terms = draft.add("Elementwise", terms, power=2)
    operation = "mean" if given.operation == "MEAN" else "sum"
    return _times(draft, draft.add("Reduce", terms, operation=operation, dim=axes), given.coeff)


def _argmax(draft: Draft, given: Fields) -> list[str]:
    has_axis = "axis" in given
    rows = draft.bottoms if has_axis else draft.add("Reshape", draft.bottoms, shape=[0, 1, -1])
    axis = draft.axis(given.axis) if has_axis else 2
    values, indices = draft.add("TopK", rows, k=given.top_k, dim=axis)
    if has_axis and given.out_max_val:
        return [values]
    found = draft.add("Elementwise", [indices])  # as floats, which all of Caffe's blobs are
    if has_axis:
        return found
    if given.out_max_val:
        found = draft.add("Concat", [*found, values], dim=1)
    # (batch, 1 or 2, top_k), and then axes of size 1 until there are as many as the bottom has
    return draft.add("Reshape", found, shape=[0, 0, 0, *[1] * (len(draft.shape) - 3)])


def _times(draft: Draft, values: list[str], factor: float) -> list[str]:
    return values if factor == 1 else draft.add("Elementwise", values, scale=factor)


TRANSLATORS = {
    "AbsVal": Translator(_absolute),
    "ArgMax": Translator(_argmax, "argmax_param"),
    "BNLL": _like("Softplus"),
    "Clip": Translator(_clip, "clip_param"),
    "Dropout": _like("Dropout", "dropout_param", p="dropout_ratio"),
    "ELU": _like("ELU", "elu_param", alpha="alpha"),
    "Eltwise": Translator(_eltwise, "eltwise_param", range(2, MAX_BLOBS + 1)),
    "Exp": Translator(_exp, "exp_param"),
    "Log": Translator(_log, "log_param"),
    "MVN": Translator(_mean_variance_norm, "mvn_param"),
    "Power": _like("Elementwise", "power_param", scale="scale", shift="shift", power="power"),
    "ReLU": Translator(_relu, "relu_param"),
    "Reduction": Translator(_reduction, "reduction_param"),
    "Sigmoid": _like("Sigmoid", "sigmoid_param"),
    "Softmax": _like("Softmax", "softmax_param", dim="axis"),
    "Swish": Translator(_swish, "swish_param"),
    "TanH": _like("Tanh", "tanh_param"),
    "Threshold": Translator(_threshold, "threshold_param"),
}
