"""A module as a graph of ONNX's operators: a network that needs no source, or a file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sampan.activity import Activity, doing
from sampan.formats.onnx.exporting.axes import DynamicAxes
from sampan.formats.onnx.exporting.capture import Call
from sampan.formats.onnx.exporting.converting import convert
from sampan.formats.onnx.exporting.writing import write_graph
from sampan.formats.onnx.network import OnnxNet
from sampan.nn import Module


def trace(
    model: Module,
    args: Any,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
) -> OnnxNet:
    """What `model(*args)` computes in evaluation mode, as plain data with a copy of the weights.

    Only the shapes and dtypes of `args` matter. Names default to the parameters of `forward` and
    the keys of its result. `dynamic_axes` lists the axes that may vary, as {"x": {0: "batch"}}; by
    default they are all that the model leaves free.
    """
    return OnnxNet(convert(Call(model, args), input_names, output_names, dynamic_axes)).eval()


def export(
    model: Module,
    args: Any,
    f: str | os.PathLike[str],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write what `trace` gives to the ONNX file `f`.

    An `OnnxNet` with `args=()` is written with the operators that it has, without tracing.
    """
    is_as_it_stands = isinstance(model, OnnxNet) and isinstance(args, tuple) and not args
    if is_as_it_stands and (input_names or output_names or dynamic_axes):
        raise ValueError("export: to rename or open an OnnxNet's axes, give example arguments")
    with doing(Activity.STORING):
        if isinstance(model, OnnxNet) and is_as_it_stands:
            graph = model.graph
        else:
            graph = convert(Call(model, args), input_names, output_names, dynamic_axes)
        write_graph(graph, Path(f), metadata or {})
