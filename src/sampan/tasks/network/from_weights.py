"""Models from weights that come without a network, and the network that the user names."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sampan.core.tensor import Tensor
from sampan.data.config import read_config
from sampan.formats.weights.loader import load_weights
from sampan.formats.weights.readers import read_weights
from sampan.nn import FeedForwardNet
from sampan.nn.net.interface import Port
from sampan.nn.parameter import uninitialized, weight_limit
from sampan.tasks import classify_images
from sampan.tasks.classify_images.network import Normalised
from sampan.tasks.network.preparation import Preparation
from sampan.tasks.network.settings import Settings
from sampan.tasks.network.side_files import read_labels
from sampan.zoo import IMAGE_NETWORKS, ImageNetwork, Preprocessing, image_network
from sampan.zoo.images import published

_KEYS = tuple(inspect.signature(FeedForwardNet).parameters)


def described_network(path: Path) -> FeedForwardNet:
    """From a TOML file of a FeedForwardNet's arguments, or a config with those as [network]."""
    values = read_config(path)
    description = values.get("network", values)
    if not isinstance(description, dict) or not {"inputs", "layers"} <= description.keys():
        raise ValueError(f"{path} must describe a FeedForwardNet, with its inputs and its layers")
    for key in sorted(description.keys() - set(_KEYS)):
        raise ValueError(f"{path} has the key {key!r}, but a network takes {', '.join(_KEYS)}")
    try:
        with uninitialized(), weight_limit():  # drawing the weights up to the limit takes minutes
            FeedForwardNet(**description)
        return FeedForwardNet(**description)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def zoo_classifier(
    architecture: str,
    path: Path,
    names: Mapping[str, str] | None,
    given: Settings,
    transposed: Collection[str] | None = None,
) -> classify_images.ImageClassifier:
    """A model of the task that knows these networks best."""
    rule = _preprocessing(architecture, given)
    labels = read_labels(given.labels, given.encoding) if given.labels else None
    weights = published.in_our_names(read_weights(path))
    with uninitialized():
        body = image_network(architecture, None, len(rule.mean), rule.size)
        body.replace_head(_head_size(body, weights) or len(labels or ()) or body.num_classes)
    if names or transposed is not None or published.misfits(weights, body):
        load_weights(body, path, names, transposed=transposed)
    else:  # as torchvision or timm published them, whose names differ a little
        body.load_state_dict(weights, strict=False)
    classes = labels or published.made_distinct(published.class_names({}, body.num_classes))
    if len(classes) != body.num_classes:
        raise ValueError(
            f"there are {len(classes):,} labels, but {path} has {body.num_classes:,} classes"
        )
    is_whole = (given.crop or ("whole" if rule.crop_share == 1 else "centre")) == "whole"
    settings = classify_images.Settings(
        model=architecture,
        size=rule.size,
        grey=len(rule.mean) == 1,
        crop="whole" if is_whole else "centre",
        flip=len(rule.mean) == 3,
        top_k=given.top_k,
    )
    return classify_images.ImageClassifier(settings, architecture, Normalised(body, rule), classes)


def _head_size(body: ImageNetwork, weights: Mapping[str, Tensor]) -> int | None:
    heads = (x for name, x in weights.items() if f".{name}".endswith(f".{body.head_name}.bias"))
    return next((x.numel() for x in heads), None)


def _preprocessing(architecture: str, given: Settings) -> Preprocessing:
    """That of the architecture's published weights, wherever `given` leaves it open."""
    entry = IMAGE_NETWORKS[architecture]
    taken = ("size", "resize", "crop", "interpolation", "colour", "scale", "mean", "std", "labels")
    for name, value in dataclasses.asdict(given).items():
        if name not in (*taken, "top_k", "encoding") and value != getattr(Settings, name):
            raise ValueError(f"a network from the zoo takes {', '.join(taken)}, but not {name}")
    if (
        given.colour == "bgr"
        or len(set(given.size or ())) > 1
        or (given.resize and given.crop == "whole")
    ):
        raise ValueError("a network from the zoo takes whole or centred squares, in grey or rgb")
    usual = entry.preprocessing or Preprocessing(entry.size, 1, mean=(0,), std=(1,))
    channels = entry.channels if given.colour is None else 1 if given.colour == "grey" else 3
    defaults: dict[str, Any] = {"size": (usual.size,), "interpolation": usual.interpolation}
    if given.scale is None and channels == 3:
        defaults |= {"mean": usual.mean, "std": usual.std}
    port = Port("images", np.dtype("float32"), ("batch", channels, None, None))
    rule = Preparation.of(given.filled(**defaults), [port])
    assert rule is not None
    assert rule.size is not None
    mean, std = (np.broadcast_to(x, channels) / (255 * rule.scale) for x in (rule.mean, rule.std))
    # Half a pixel more, so that the short side is not rounded down
    share = min(rule.size[0] / (rule.resize + 0.5), 1) if rule.resize else usual.crop_share
    return Preprocessing(
        rule.size[0], share, rule.interpolation, (*mean.tolist(),), (*std.tolist(),)
    )
