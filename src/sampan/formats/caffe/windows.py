"""Translators for the layers that slide a window: convolution, pooling and LRN."""

from __future__ import annotations

from sampan.formats.caffe.draft import Draft, Translator
from sampan.formats.caffe.fields import Fields
from sampan.formats.caffe.learning import learn_filters

MAX_LOCAL_SIZE = 255  # of LRN, whose every neighbour is a term of its own


def _convolution(draft: Draft, given: Fields) -> list[str]:
    axes = len(draft.shape) - 2
    if axes not in (1, 2) or draft.axis(given.axis) != 1:
        raise ValueError(
            f"only one or two spatial axes after axis 1 are supported, not axis {given.axis} "
            f"of shape {draft.shape}"
        )
    kernel = _per_axis(given, "kernel_size", axes, None)
    is_transposed = draft.layer.type == "Deconvolution"
    inputs, outputs = draft.shape[1], given.num_output
    whole, grouped = (inputs, outputs) if is_transposed else (outputs, inputs)
    learn_filters(draft, given, (whole, grouped // max(given.group, 1), *kernel))
    return draft.add(
        f"ConvTranspose{axes}d" if is_transposed else f"Conv{axes}d",
        draft.bottoms,
        in_channels=inputs,
        out_channels=outputs,
        kernel_size=kernel,
        stride=_per_axis(given, "stride", axes, 1),
        padding=_per_axis(given, "pad", axes, 0),
        dilation=_per_axis(given, "dilation", axes, 1),
        groups=given.group,
        bias=given.bias_term,
    )


def _pooling(draft: Draft, given: Fields) -> list[str]:
    _require_images(draft)
    if given.pool == "STOCHASTIC":
        raise ValueError("STOCHASTIC pooling is not supported")
    kind = "MaxPool2d" if given.pool == "MAX" else "AvgPool2d"
    stride, padding = _per_axis(given, "stride", 2, 1), _per_axis(given, "pad", 2, 0)
    if given.global_pooling:
        has_kernel = any(name.startswith("kernel") for name in given.given())
        if has_kernel or stride != [1, 1] or any(padding):
            raise ValueError("global_pooling takes no kernel, stride or pad")
        return draft.add(f"Adaptive{kind}", draft.bottoms, output_size=1)
    kernel = _per_axis(given, "kernel_size", 2, None)
    rounds_up = given.either("round_mode", "ceil_mode") in ("CEIL", True)
    window = {"kernel_size": kernel, "stride": stride, "padding": padding}
    results = draft.add(kind, draft.bottoms, **window, ceil_mode=rounds_up)
    # Caffe drops a last window that starts outside only if there is padding. Otherwise it keeps
    # it, empty, and gives -FLT_MAX or NaN there.
    for size, taps, step in zip(draft.shape[2:], kernel, stride, strict=True):
        if rounds_up and not any(padding) and -((taps - size) // step) * step >= size:
            raise ValueError(
                f"with size {size}, kernel {taps} and stride {step}, its last window would be "
                "empty; add round_mode: FLOOR"
            )
    return results


def _response_norm(draft: Draft, given: Fields) -> list[str]:
    _require_images(draft)
    size, alpha, beta = given.local_size, given.alpha, given.beta
    if size % 2 == 0 or size > MAX_LOCAL_SIZE:
        raise ValueError(f"local_size must be odd and at most {MAX_LOCAL_SIZE}, not {size}")
    if given.norm_region == "ACROSS_CHANNELS":
        return draft.add(
            "LocalResponseNorm", draft.bottoms, size=size, alpha=alpha, beta=beta, k=given.k
        )
    squares = draft.add("Elementwise", draft.bottoms, power=2)
    means = draft.add("AvgPool2d", squares, kernel_size=size, stride=1, padding=size // 2)
    factors = draft.add("Elementwise", means, scale=alpha, shift=1, power=-beta)  # Caffe omits k
    return draft.add("Combine", draft.bottoms + factors, operation="product")


def _require_images(draft: Draft) -> None:
    if len(draft.shape) != 4:
        raise ValueError(f"its bottom must be (batch, channels, height, width), not {draft.shape}")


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
    "Convolution": Translator(_convolution, "convolution_param"),
    "Deconvolution": Translator(_convolution, "convolution_param"),
    "LRN": Translator(_response_norm, "lrn_param"),
    "Pooling": Translator(_pooling, "pooling_param"),
}
