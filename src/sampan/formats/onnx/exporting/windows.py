"""Convolution and pooling. ONNX pads each side, where the primitives name the result's size."""

from __future__ import annotations

import math
from typing import Any

from sampan.formats.onnx.exporting.builder import Builder
from sampan.ir import sizes
from sampan.ir.node import Node
from sampan.ir.primitives.convolution import Window
from sampan.ir.sizes import Dim, same


def convolve(builder: Builder, node: Node, x: str, weight: str) -> str:
    pads, is_exact = _pads(node)
    y = builder.add("Conv", x, weight, pads=pads, group=node.attrs["groups"], **_geometry(node))
    return y if is_exact else _cropped(builder, node, y)


def pool(builder: Builder, node: Node, x: str, *guide: str) -> str:
    if guide not in ((), (x,)):
        raise ValueError("ONNX has no operator for the second derivative of max pooling")
    (pads, is_exact), geometry = _pads(node), _geometry(node)
    taps = geometry["kernel_shape"]
    if any(pad >= size for pad, size in zip(pads, taps * 2, strict=True)):  # runtimes refuse that
        filling = builder.scalar(-math.inf if guide else 0, node.dtype)
        x = builder.add("Pad", x, builder.sizes(0, 0, *pads[:2], 0, 0, *pads[2:]), filling)
        pads = [0] * 4
    if guide:
        y = builder.add("MaxPool", x, pads=pads, **geometry)
    else:
        del geometry["dilations"]  # averages have none
        mean = builder.add("AveragePool", x, pads=pads, count_include_pad=1, **geometry)
        y = builder.add("Mul", mean, builder.scalar(math.prod(taps), node.dtype))
    return y if is_exact else _cropped(builder, node, y)


def convolve_back(builder: Builder, node: Node, y: str, weight: str) -> str:
    windows: tuple[Window, ...] = node.attrs["windows"]
    after = list(map(_overhang, windows, node.inputs[0].shape[2:], node.shape[2:]))
    if not all(isinstance(size, int) for size in after):
        raise ValueError("a convolution's gradient can be exported only for fixed image sizes")
    pads = [*(window.padding for window in windows), *(max(size, 0) for size in after)]
    group = node.attrs["groups"]
    x = builder.add("ConvTranspose", y, weight, pads=pads, group=group, **_geometry(node))
    if min(after) < 0:  # no window reaches these elements
        x = builder.add("Pad", x, builder.sizes(*[0] * 6, *(max(-size, 0) for size in after)))
    return x


def _geometry(node: Node) -> dict[str, Any]:
    taps, strides, _, dilations = map(list, zip(*node.attrs["windows"], strict=True))
    return {"kernel_shape": taps, "strides": strides, "dilations": dilations}


def _overhang(window: Window, count: Dim, length: Dim) -> Dim:
    """How far the last of `count` windows reaches past the image."""
    return (count - 1) * window.stride + window.span - window.padding - length


def _pads(node: Node) -> tuple[list[int], bool]:
    """The padding, and whether it gives the node's size for every input, rather than more."""
    windows: tuple[Window, ...] = node.attrs["windows"]
    after, is_exact = [], True
    for window, count, length in zip(
        windows, node.shape[2:], node.inputs[0].shape[2:], strict=True
    ):
        least = sizes.example(_overhang(window, count, length))
        ample = max(least + window.stride - 1, 0)
        fitting = [
            pad
            for pad in range(max(least, 0), least + window.stride)
            if same((length + window.padding + pad - window.span) // window.stride + 1, count)
        ]
        after.append(window.padding if window.padding in fitting else min(fitting, default=ample))
        is_exact &= bool(fitting)
    return [*(window.padding for window in windows), *after], is_exact


def _cropped(builder: Builder, node: Node, y: str) -> str:
    starts, axes = builder.sizes(0, 0), builder.sizes(2, 3)
    return builder.add("Slice", y, starts, builder.sizes(*node.shape[2:]), axes)
