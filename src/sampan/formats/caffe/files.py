"""Reading Caffe's text and binary files, with legacy forms brought up to date."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sampan.formats.caffe.schema import LEGACY_TYPES, SCHEMA
from sampan.formats.protobuf import Message, enum_name
from sampan.untrusted import require_size, resolved_inside, within

MAX_TEXT_BYTES = 4 * 2**20  # a ResNet of 1,001 layers takes under a quarter of it
MAX_BINARY_BYTES = 2**31 - 1  # protobuf's own limit
MAX_LAYERS = 10_000
MAX_CONNECTIONS = 40_000  # bottoms and tops in all; each takes up to a millisecond to translate
MAX_AXES = 32  # of a blob, as in Caffe

_LONGEST_PATH = 4096  # characters, as on Linux

Array: TypeAlias = NDArray[np.float32]
FilePath: TypeAlias = str | os.PathLike[str]


def read_text(kind: str, path: Path) -> Message:
    require_size(path, MAX_TEXT_BYTES)
    text = path.read_text("utf-8-sig", errors="replace")  # comments come in any encoding
    if "\0" in text:
        raise ValueError(
            f"{path} is not UTF-8 text; save it as that, or name it *.caffemodel if it is one"
        )
    try:
        return SCHEMA.from_text(kind, text, path)
    except ValueError as error:
        ending = " It is misspelt, or is not supported." if "no field named" in str(error) else ""
        raise ValueError(f"{error}{ending}") from None


def is_binary(path: Path) -> bool:
    return path.suffix.lower() == ".caffemodel"


def read_net(path: Path, only_weights: bool = False) -> Message:
    """A Net message, all of whose layers are in `layer`."""
    if only_weights or is_binary(path):
        require_size(path, MAX_BINARY_BYTES)
        data = path.read_bytes()
        # Two bytes make an empty layer, which takes hundreds in memory, so they are counted first.
        _require_few_layers(SCHEMA.from_bytes("Outline", data, path), path)
        net = SCHEMA.from_bytes("Weights" if only_weights else "Net", data, path)
    else:
        net = read_text("Net", path)
        _require_few_layers(net, path)
    if net.layer and net.layers:
        raise ValueError(f"{path} has both `layer` and the legacy `layers`; use one form")
    for old in net.layers:
        if old.HasField("layer"):
            raise ValueError(f"{path} has Caffe's first form of layers, V0, which is not supported")
        _upgrade(old, net.layer.add())
    if only_weights:
        return net
    if (count := sum(len(x.bottom) + len(x.top) for x in net.layer)) > MAX_CONNECTIONS:
        raise ValueError(f"{path} has {count:,} bottoms and tops; the limit is {MAX_CONNECTIONS:,}")
    if is_binary(path):
        _require_plain_rounding(net, path)
    return net


def read_mean(path: FilePath) -> Array:
    """The mean image in a `.binaryproto` file, as (channels, height, width)."""
    require_size(Path(path), MAX_BINARY_BYTES)
    blob = SCHEMA.from_bytes("Blob", Path(path).read_bytes(), path)
    with within(path):
        array = array_of(blob)
        if array.ndim < 3 or math.prod(array.shape[:-3]) != 1:
            raise ValueError(f"it holds a blob of shape {array.shape}, which is not one image")
    return array.reshape(array.shape[-3:])


def array_of(blob: Message) -> Array:
    legacy = ("num", "channels", "height", "width")
    is_legacy = any(map(blob.HasField, legacy))
    shape = tuple(getattr(blob, name) for name in legacy) if is_legacy else tuple(blob.shape.dim)
    values = blob.double_data or blob.data
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or math.prod(shape) != len(values):
        raise ValueError(f"a blob claims the shape {shape[:MAX_AXES]} for {len(values)} values")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(values, np.float32).reshape(shape)


def find_inside(folder: Path, reference: str) -> Path | None:
    """The file that a solver or a definition refers to, if it lies inside `folder`.

    Such paths start from wherever Caffe was run, so "examples/mnist/net.prototxt" is also looked
    for as "mnist/net.prototxt" and as "net.prototxt". One that climbs with ".." is not followed.
    """
    parts = [part for part in reference.replace("\\", "/").split("/") if part]
    if ".." in parts or len(reference) > _LONGEST_PATH:
        return None
    for start in range(len(parts)):
        path = folder.joinpath(*parts[start:])
        if os.path.isfile(path) and resolved_inside(folder, path):
            return path
    return None


def _require_few_layers(net: Message, path: Path) -> None:
    if (count := len(net.layer) + len(net.layers)) > MAX_LAYERS:
        raise ValueError(f"{path} has {count:,} layers, and at most {MAX_LAYERS:,} are read")


def _require_plain_rounding(net: Message, path: Path) -> None:
    """The `ceil_mode: false` of forks, which DenseNet has, is saved as `round_mode: CEIL` is."""
    for layer in net.layer:
        pooling = layer.pooling_param
        if pooling.HasField("round_mode") and enum_name(pooling, "round_mode") == "CEIL":
            raise ValueError(
                f"{path}: layer {layer.name!r} rounds up if Caffe saved it, but down if a fork "
                "with ceil_mode did; give the prototxt too"
            )


def _upgrade(old: Message, layer: Message) -> None:
    def param(position: int) -> Any:
        return layer.param[position] if position < len(layer.param) else layer.param.add()

    of_params = {
        "param": "name",
        "blobs_lr": "lr_mult",
        "weight_decay": "decay_mult",
        "blob_share_mode": "share_mode",
    }
    for field, value in old.ListFields():
        if field.name in of_params:
            for position, item in enumerate(value):
                setattr(param(position), of_params[field.name], item)
        elif field.name == "type":
            layer.type = LEGACY_TYPES[enum_name(old, "type")]
        elif field.name == "name":
            layer.name = value
        else:
            getattr(layer, field.name).MergeFrom(value)
