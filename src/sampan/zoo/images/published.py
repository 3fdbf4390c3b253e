"""Image networks with the weights that timm and torchvision publish."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from sampan.core.tensor import Tensor
from sampan.formats.pretrained import Pretrained
from sampan.formats.snapshot import read_safetensors
from sampan.nn.parameter import uninitialized
from sampan.zoo.images.catalog import IMAGE_NETWORKS, image_network
from sampan.zoo.images.network import ImageNetwork, Preprocessing

_WEIGHTS = "model.safetensors"
_PUBLISHED = {name: x.preprocessing for name, x in IMAGE_NETWORKS.items() if x.preprocessing}
# timm writes VGG's dense layers under these names, the first two as convolutions.
_TIMM_VGG = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}
# The arguments of timm's constructors that are checked elsewhere, or that matter only in training
_HARMLESS_ARGUMENTS = {"in_chans", "num_classes", "global_pool", "drop_rate", "drop_path_rate"}
_AUXILIARY_HEAD = re.compile(r"aux[12]\.")  # GoogLeNet's, which only its training used


class PretrainedNetwork(NamedTuple):
    network: ImageNetwork
    architecture: str
    preprocessing: Preprocessing
    classes: list[str]


def pretrained_network(source: str | Path, architecture: str | None = None) -> PretrainedNetwork:
    """The network, in evaluation mode, of a hub id, a folder or a safetensors file.

    The architecture is the one named here, or else in timm's config.json, or else the one that the
    weights' names and shapes fit.
    """
    config = _config(Path(source))
    architecture = architecture or _architecture_in(config, source)
    if architecture is not None and architecture not in _PUBLISHED:
        raise ValueError(
            f"{source}: the architecture {architecture!r} is not one whose weights Sampan loads: "
            + ", ".join(_PUBLISHED)
        )
    weights = in_our_names(read_safetensors(_weights_file(Path(source)))[0])
    architecture = architecture or _recognise(weights, source)
    try:
        preprocessing = _preprocessing(config, _PUBLISHED[architecture])
        network = _shaped_for(weights, architecture, preprocessing)
        if problems := misfits(weights, network):
            more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
            raise ValueError(f"the weights do not fit {architecture}: {problems[0]}{more}")
        classes = made_distinct(class_names(config, network.num_classes))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    network.load_state_dict(weights, strict=False)
    return PretrainedNetwork(network.eval(), architecture, preprocessing, classes)


def _config(source: Path) -> dict[str, Any]:
    """A model on the hub must have one. On disk, it lies beside model.safetensors or is absent."""
    if source.is_file() or source.suffix == ".safetensors":
        return _config(source.parent) if source.name == _WEIGHTS and source.is_file() else {}
    if source.is_dir() and not (source / "config.json").exists():
        return {}
    return Pretrained(source.as_posix()).json()


def _weights_file(source: Path) -> Path:
    if source.suffix in (".pth", ".pt", ".bin") and source.is_file():
        raise ValueError(
            f"{source} is a pickle, which could run code as it loads; "
            "convert it with safetensors.torch.save_file"
        )
    if source.is_file() or source.suffix == ".safetensors":
        return source
    files = list(source.glob("*.safetensors"))
    return files[0] if len(files) == 1 else Pretrained(source.as_posix()).path(_WEIGHTS)


def _architecture_in(config: Mapping[str, Any], source: str | Path) -> str | None:
    if "architecture" in config:
        return str(config["architecture"])
    if "model_type" in config or "architectures" in config:
        raise ValueError(
            f"{source} is a model for the transformers library; give one with timm's or "
            "torchvision's weights, such as timm/resnet50.a1_in1k"
        )
    return None


def in_our_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = _TIMM_VGG if "pre_logits.fc1.weight" in weights else {}
    ours = {}
    for name, value in weights.items():
        layer, _, kind = name.rpartition(".")
        if layer in renamed:
            ours[f"{renamed[layer]}.{kind}"] = value.flatten(1) if value.ndim > 1 else value
        elif not _AUXILIARY_HEAD.match(name):
            # torchvision's own DenseNet files say norm.1 for norm1.
            ours[re.sub(r"(denselayer\d+\.(?:norm|conv))\.", r"\1", name)] = value
    return ours


def _recognise(weights: Mapping[str, Tensor], source: str | Path) -> str:
    for architecture, preprocessing in _PUBLISHED.items():
        if not misfits(weights, _shaped_for(weights, architecture, preprocessing)):
            return architecture
    raise ValueError(
        f"{source}: the weights' names and shapes fit none of these: {', '.join(_PUBLISHED)}"
    )


def _shaped_for(
    weights: Mapping[str, Tensor], architecture: str, preprocessing: Preprocessing
) -> ImageNetwork:
    """A network without values, whose head has as many classes as that of `weights`."""
    with uninitialized():
        network = image_network(architecture, None, len(preprocessing.mean), preprocessing.size)
        head = weights.get(f"{network.head_name}.weight")
        if head is not None and head.ndim > 1 and head.numel() > 0:
            network.replace_head(head.shape[0])
    return network


def misfits(weights: Mapping[str, Tensor], network: ImageNetwork) -> list[str]:
    own = network.state_dict()
    problems = []
    for name, value in own.items():
        if name not in weights:
            if not name.endswith(".num_batches_tracked"):  # older files lack these counters
                problems.append(f"{name} is missing")
        elif weights[name].shape != value.shape:
            problems.append(f"{name} has shape {weights[name].shape} instead of {value.shape}")
        elif value.is_floating_point() and not weights[name].is_floating_point():
            problems.append(f"{name} holds {weights[name].dtype.name}, not floating point")
    return problems + [f"{name} is unexpected" for name in weights if name not in own]


def _preprocessing(config: Mapping[str, Any], usual: Preprocessing) -> Preprocessing:
    """Early configs of timm have these keys at the top, and later ones in `pretrained_cfg`."""
    try:
        arguments = config.get("model_args", {})
        values = {**config, **config.get("pretrained_cfg", {}), **arguments}
        _, height, width = values.get("input_size", (3, usual.size, usual.size))
        if height != width:
            raise ValueError(f"the input must be square, not {height} x {width}")
        # Any other value would change the results without changing any weight's shape.
        for key, supported in {"crop_mode": "center", "global_pool": "avg"}.items():
            if values.get(key, supported) != supported:
                raise ValueError(f"{key} is {values[key]!r}, and only {supported!r} is supported")
        if changes := sorted(set(arguments) - _HARMLESS_ARGUMENTS):
            raise ValueError(f"model_args changes the architecture's {', '.join(changes)}")
        return Preprocessing(
            int(height),
            float(values.get("crop_pct", usual.crop_share)),
            values.get("interpolation", usual.interpolation),
            tuple(map(float, values.get("mean", usual.mean))),
            tuple(map(float, values.get("std", usual.std))),
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot use config.json: {error}") from None


def class_names(config: Mapping[str, Any], count: int) -> list[str]:
    """Those of the config. Without any, 1,000 classes are taken for ImageNet's, as timm does."""
    names = config.get("label_names", config.get("labels"))
    if names is None and count == 1000:
        listing = resources.files(__package__) / "imagenet_classes.txt"
        return listing.read_text(encoding="utf-8").splitlines()
    numbers = [str(number) for number in range(count)]
    if names is None or isinstance(names, dict):
        return [str((names or {}).get(number, number)) for number in numbers]
    if not isinstance(names, list) or len(names) != count:
        raise ValueError(f"label_names in config.json must list the head's {count} classes")
    return [str(name) for name in names]


def made_distinct(names: list[str]) -> list[str]:
    """Lists of ImageNet's classes often have "crane" twice, as a bird and as a machine."""
    counts = Counter(names)
    return [x if counts[x] == 1 else f"{x} ({number})" for number, x in enumerate(names)]
