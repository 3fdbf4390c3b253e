"""Compares the ImageNet networks with torchvision's and timm's, and prints a Markdown table.

A peer's network gets random weights and saves them as it would publish them. Sampan loads those
files, and each side prepares the images in its own way. A name with a slash is a model on the hub,
which keeps its weights. This needs torch, torchvision and timm; see docs/zoo.md.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import sampan as sp
from sampan import zoo
from sampan.data import read_image

LAYOUTS = Path(__file__).parent / "zoo" / "images" / "peer_layouts.json"
IMAGENET = [name for name, x in zoo.IMAGE_NETWORKS.items() if x.preprocessing]
TOLERANCE = 1e-3


def layout(network):
    """The number of parameters, and a digest of the names and shapes of them and of the buffers.

    It leaves out GoogLeNet's auxiliary heads.
    """
    state = network.state_dict()
    shapes = sorted((name, list(x.shape)) for name, x in state.items() if name[:3] != "aux")
    return {
        "parameters": sum(x.numel() for name, x in network.named_parameters() if name[:3] != "aux"),
        "digest": hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16],
    }


def usual_peer(name):
    return "timm" if "/" in name or name.startswith(("resnetv2", "inception")) else "torchvision"


def from_torchvision(name):
    """The network, its preprocessing, and a function that saves it in a folder."""
    import safetensors.torch
    from torchvision import models

    options = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
    network = models.get_model(name, **options)

    def save(folder):
        safetensors.torch.save_file(network.state_dict(), Path(folder, "model.safetensors"))

    return network, models.get_model_weights(name).IMAGENET1K_V1.transforms(), save


def from_timm(name):
    import timm
    from timm.models._hub import save_for_hf

    is_published = "/" in name
    network = timm.create_model(f"hf-hub:{name}" if is_published else name, is_published)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    return network, transform, lambda folder: save_for_hf(network, folder, safe_serialization=True)


def randomize(torch, network, batch):
    """Weights under which every layer matters and the largest logit is about 10."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 1)
            layer.bias.uniform_(0, 1)
            layer.momentum = 1.0  # so that one pass sets the running statistics
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            head = layer
            torch.nn.init.kaiming_uniform_(layer.weight)
            if layer.bias is not None:
                layer.bias.uniform_(-0.1, 0.1)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules()):
        network.train()(batch)
    head.weight *= 10 / network.eval()(batch).abs().max()


def generated_images():
    """Blotches of colour, coarse in a wide image and fine in a tall one."""
    rng = np.random.default_rng(0)
    grids = (rng.integers(0, 256, (side, side, 3), np.uint8) for side in (5, 60))
    sizes = (451, 300), (333, 517)
    return [Image.fromarray(x).resize(size) for x, size in zip(grids, sizes, strict=True)]


def compare(name, peer, images, compiled):
    """The peer's layout, its logits, and ours."""
    import torch

    torch.manual_seed(0)
    network, transform, save = (from_timm if peer == "timm" else from_torchvision)(name)
    batch = torch.stack([transform(image) for image in images])
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        if "/" not in name:
            randomize(torch, network, batch)
            save(folder)
        expected = network.eval()(batch).numpy()
        ours = zoo.pretrained_network(name if "/" in name else folder)

    @sp.no_grad()
    def logits(pixels):
        return ours.network(ours.preprocessing.normalize(pixels))

    pixels = sp.tensor(np.stack([ours.preprocessing.crop(image) for image in images]))
    return layout(network), expected, (sp.compile(logits) if compiled else logits)(pixels).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=IMAGENET)
    parser.add_argument("--peer", choices=["torchvision", "timm"])
    parser.add_argument("--images", nargs="+", help="two or more files, instead of generated ones")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--record", action="store_true", help=f"update {LAYOUTS.name}")
    arguments = parser.parse_args()
    images = list(map(read_image, arguments.images or [])) or generated_images()
    layouts = json.loads(LAYOUTS.read_text())
    agrees = True
    print("| Network | Peer | Parameters | Largest logit | Between images | Difference |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for name in arguments.names:
        peer = arguments.peer or usual_peer(name)
        theirs, expected, actual = compare(name, peer, images, arguments.compiled)
        difference = np.abs(actual - expected).max()
        agrees &= bool(difference <= TOLERANCE)
        print(
            f"| `{name}` | {peer} | {theirs['parameters']:,} | {np.abs(expected).max():.1f} "
            f"| {np.ptp(expected, axis=0).max():.2f} | {difference:.1e} |",
            flush=True,
        )
        if arguments.record and name in IMAGENET and peer == usual_peer(name):
            layouts[name] = theirs
            LAYOUTS.write_text(json.dumps(layouts, indent=2) + "\n")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
