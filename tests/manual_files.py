"""Small stand-ins for the files that the manual's examples take their reader to have."""

import functools
import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import tiny_models
from foreign_weights import paddle_pass, torch_pickle, torch_zip
from helpers import real_data
from PIL import Image
from safetensors.numpy import save

from sampan import zoo

REVIEWS = [
    (f"the {thing} was {word} on day {day}", label)
    for day in range(10)
    for thing in ("film", "phone")
    for word, label in (("good", 1), ("bad", 0))
]
PROSE = "The boat left at dawn.\nROMEO: To be, or not to be\n" * 20
GERMAN, ENGLISH = "ein hund läuft über das gras .\n" * 8, "a dog runs on the grass .\n" * 8
TAGGED = [("The", "DET"), ("committee", "NOUN"), ("approved", "VERB"), ("it", "PRON")]
CONLLU = "".join(f"{n}\t{w}\t_\t{tag}" + "\t_" * 6 + "\n" for n, (w, tag) in enumerate(TAGGED, 1))


def text(content):
    return lambda path: path.write_text(content, encoding="utf-8")


def table(header, rows):
    return text("".join(",".join(map(str, row)) + "\n" for row in [header.split(), *rows]))


def photo(path):
    pixels = np.random.default_rng(list(path.name.encode())).integers(256, size=(6, 8, 3))
    Image.fromarray(pixels.astype(np.uint8)).resize((320, 240)).save(path)


def photos(path):
    for split, count in (("train", 4), ("val", 1)):
        for label in ("cat", "dog"):
            (path / split / label).mkdir(parents=True)
            for n in range(count):
                photo(path / split / label / f"{split}-{label}-{n}.jpg")


def published_resnet(path):
    """A folder of that name is read in place of the hub. Its images are small, to be quick."""
    path.mkdir()
    (path / "model.safetensors").write_bytes(_resnet_weights())
    config = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (path / "config.json").write_text(json.dumps(config))


@functools.cache
def _resnet_weights():
    weights = zoo.image_network("resnet18", num_classes=3).state_dict()
    return save({name: x.numpy() for name, x in weights.items()})


def glove(path):
    path.write_bytes(gzip.compress(b"good 0.1 0.2 0.3\nfilm 0.3 0.1 0.0\nbad 0.5 0.5 0.1\n"))


def paddle_network(path):
    sizes = {"___conv_0__.w0": 32 * 3 * 5 * 5, "___conv_0__.wbias": 32}
    sizes |= {f"___batch_norm_0__.{name}": 32 for name in ("w0", "w1", "w2", "wbias")}
    sizes |= {"___fc_layer_0__.w0": 32 * 28 * 28 * 10, "___fc_layer_0__.wbias": 10}
    paddle_pass(path, {name: np.ones(size, np.float32) for name, size in sizes.items()})


def paddle_list(path):
    rows = REVIEWS[:32] if path.stem == "train" else REVIEWS[32:]
    path.with_suffix(".txt").write_text("".join(f"{y}\t{x}\n" for x, y in rows))
    path.write_text(f"{path.stem}.txt\n")


def lenet(path):
    shutil.copytree(real_data("caffe/lenet"), path.parent, dirs_exist_ok=True)


MAKERS = {
    "reviews.csv test.csv new.csv": table("text label", REVIEWS),
    "input.txt other.txt": text(PROSE),
    "train.de val.de test.de": text(GERMAN),
    "train.en val.en test.en": text(ENGLISH),
    "train.conllu dev.conllu": text(f"{CONLLU}\n" * 8),
    "ratings.csv": table(
        "user item rating",
        [(u, i, (u + i) % 5 + 1) for u in range(1, 9) for i in (1, 2, 318, 7153) if u + i > 2],
    ),
    "early.csv": table("year sunspots", [(1700 + n, n * 7 % 23) for n in range(80)]),
    "train.list test.list": paddle_list,
    "dict.txt": text("bad\ngood\nthe\nphone\nfilm\nwas\non\nday\n" + "\n".join("0123456789")),
    "new.txt": text("the phone was good\n"),
    "glove.840B.300d.txt.gz": glove,
    "photo.jpg cat.png IMG_0042.JPG": photo,
    "photos": photos,
    "timm/resnet18.a1_in1k": published_resnet,
    "reviews.safetensors": lambda path: tiny_models.make("classify-text").save(path),
    "model.pt": lambda path: path.write_bytes(torch_zip(torch_pickle((2, 3), (3, 1)))),
    "output/pass-00014": paddle_network,
    "lenet.prototxt": lenet,
}


def supply_files(code):
    """Make, in the working directory, each absent file that `code` names."""
    named = set(re.findall(r"[\w./-]+", code))
    for names, make in MAKERS.items():
        for path in map(Path, sorted(named.intersection(names.split()))):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                make(path)
