"""Writes a new folder of stored files: python -m stored.writing NEW_FOLDER, from tests/.

It needs the hub and onnx extras.
"""

import contextlib
import gzip
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from published_bert import write_tiny
from stored import fitting

import sampan as sp
from sampan import nn, tasks
from sampan.cli import main
from sampan.data import pack_images, read_images
from sampan.tasks import network

WORDS = ["the", "food", "was", "very", "Lantau", "USA", "42", "café", "badly", "好", "差", "!"]
TEXTS = ["the food was very good!", "Lantau's 42 CAFÉS 很差", ""]
IMAGES = ["data/images/dark/0.png", "data/images/light/1.png"]
PERIOD = 13  # of an image network's weights

RUN = """task = "language-model"
data = "data/text.txt"
out = "run"
resume = true
embedding = 3
hidden = 3
layers = 1
batch-size = 4
window = 32
save_every = 7
keep = 1
"""
CUSTOM = """data = "data/words.txt"
out = "custom"
provider = "data/own.py:process"
steps = 4
lr = 0.1
optimizer_args = { weight_decay = 0.01 }

[network]
layers = [
    { name = "embed", type = "Embedding", inputs = "words", embedding_dim = 3 },
    { name = "gru", type = "GRU", inputs = { input = "embed", lengths = "words_lengths" }, \
hidden_size = 2, batch_first = true },
    { name = "pool", type = "SequencePool", inputs = ["gru", "words_lengths"], batch_first = true },
    { name = "scores", type = "Linear", out_features = 2 },
]
"""
OWN = """from sampan import nn
from sampan.data import integer_value, integer_value_sequence, provider


@provider({"words": integer_value_sequence(5), "label": integer_value(2)})
def process(settings, filename):
    with open(filename, encoding="utf-8") as file:
        for line in file:
            yield [len(word) % 5 for word in line.split()], len(line) % 2


class Network(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(5, 3)
        self.rnn = nn.RNN(3, 2, batch_first=True)

    def forward(self, words, lengths):
        return self.rnn(self.embed(words), lengths=lengths)[1][0]
"""
CAFFE = {
    "train.prototxt": """layer { name: "data" type: "Data" top: "data" top: "label"
  data_param { batch_size: 2 } transform_param { scale: 0.01 mirror: true } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" param { lr_mult: 2 }
  convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
  pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["fc", "label"] }""",
    "solver.prototxt": 'net: "train.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 2',
}


def write_data():
    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS, k=rng.randint(2, 5))) for _ in range(20)]
    marks = [["x"], ["y", "z"], ["x", "z"]]
    waves = [(5 + 4 * np.sin(n) + rng.gauss(0, 0.2), rng.random()) for n in range(80)]
    files = {
        "text.txt": lines,
        "words.txt": lines,
        "reviews.csv": ["text,label", *(f"{x},{'ab'[n % 2]}" for n, x in enumerate(lines))],
        "topics.jsonl": [
            json.dumps({"text": x, "label": marks[n % 3]}) for n, x in enumerate(lines)
        ],
        "pairs.csv": [
            "source,target,label",
            *(f"{x},{' '.join(x.split()[::-1])},{'ab'[n % 2]}" for n, x in enumerate(lines)),
        ],
        "chunks.txt": [
            "".join(f"{x} {len(x) % 2} {'B-N' if x[0].isupper() else 'O'}\n" for x in line.split())
            for line in lines
        ],
        "segmented.txt": [" ".join(rng.choices(["新", "世纪", "新华社"], k=3)) for _ in lines],
        "ratings.csv": ["user,item,rating", *(f"{n % 4},i{n % 7},{n % 5}" for n in range(20))],
        "series.csv": [
            "step,sales,price,mood",
            *(f"{n},{x * x:.2f},{y:.2f},{'ab'[y > 0.5]}" for n, (x, y) in enumerate(waves)),
        ],
    }
    for name, each in files.items():
        Path("data", name).write_text("\n".join(each) + "\n", "utf-8")
    Path("data/own.py").write_text(OWN)
    noise = np.random.default_rng(0)
    for name, level in ("dark", 0), ("light", 100):
        Path("data/images", name).mkdir(parents=True)
        for number in range(3):
            pixels = noise.integers(level, level + 150, (7, 9, 3), np.uint8)
            Image.fromarray(pixels).save(f"data/images/{name}/{number}.png")


def recipes():
    """By name: the task, its data, its settings, and examples to answer."""
    small, past = {"embedding": 3, "hidden": 2}, {"sales": [9, 30, None, 70], "price": [0.1] * 4}
    for cell, more in {"lstm": {"layers": 2}, "gru": {"unit": "word"}, "rnn": {}}.items():
        sizes = {"model": cell, "embedding": 2, "hidden": 2, "layers": 1, "tied": cell == "gru"}
        yield cell, "language-model", "text.txt", sizes | more | {"batch_size": 2}, TEXTS
    yield "bow", "classify-text", "reviews.csv", {"max_vocabulary": 400, "lr": 5}, TEXTS
    yield "average", "classify-text", "topics.jsonl", {"model": "average", **small}, TEXTS
    for name in "cnn", "gru":
        yield name, "classify-text", "reviews.csv", {"model": name, **small}, TEXTS
    pairs = {"model": "lstm", "text": "source,target", **small}
    yield "lstm", "classify-text", "pairs.csv", pairs, [TEXTS[:2]]
    yield "bert", "classify-text", "reviews.csv", {"model": "bert", "lr": 0.01}, TEXTS
    for name in "mlp", "lenet", "convnet", "cifar_alexnet", "resnet20":
        frame = {"crop": "centre" if name == "lenet" else "whole", "grey": name == "mlp"}
        yield name, "classify-images", "images", {"model": name, "size": 6, **frame}, IMAGES
    tagger = {**small, "filters": 2, "layers": 1}
    tokens = [["Lantau", "0"], ["was", "1"], ["unheard-of", "0"]]
    yield "words", "tag", "chunks.txt", tagger | {"text": "1,2"}, [tokens]
    yield "characters", "tag", "segmented.txt", tagger, ["新华社新世纪 的"]
    yield "lstm", "translate", "pairs.csv", {"hidden": 4, "steps": 30}, TEXTS
    rated = [{"user": 1, "item": "i2"}, {"user": "new", "item": "i3"}]
    yield "factorization", "recommend", "ratings.csv", {"factors": 2}, rated
    series = {"hidden": 2, "window": 3}
    yield "forecasts", "series", "series.csv", series | {"label": "sales", "horizon": 2}, [past]
    yield "classes", "series", "series.csv", series | {"label": "mood", "model": "lstm"}, [past]
    yield "rbm", "rbm", "images", {"hidden": 3, "size": 4}, IMAGES
    own = {"provider": "data/own.py:process", "network": "data/own.py:Network"}
    yield "traced", "custom", "words.txt", own, [[1, 4, 2], [3]]
    yield "caffe", "network", "images", {"model": "caffe.safetensors"}, IMAGES


def models(scratch):
    """Each with its name, its data and its examples."""
    write_tiny(Path("bert"))
    for name, text in CAFFE.items():
        (scratch / name).write_text(text)
    np.save(scratch / "mean.npy", np.arange(108).reshape(3, 6, 6))
    files = [scratch / name for name in (*CAFFE, "mean.npy")]
    network.import_files(files, size=6, colour="bgr").save("caffe.safetensors")
    for name, task, data, settings, examples in recipes():
        out, settings = scratch / f"{task}.{name}", {"steps": 4, "lr": 0.05} | settings
        yield name, tasks.train(task, f"data/{data}", out, **settings)[0], data, examples
    shutil.rmtree("bert")
    os.remove("caffe.safetensors")

    Path("custom.toml").write_text(CUSTOM)
    assert main(["train", "custom.toml", "--out", str(scratch / "custom")]) == 0
    yield "described", tasks.load(scratch / "custom"), "words.txt", [[1, 4, 2], [3]]
    layers = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2)
    options = {"classes": ["dark", "light"], "resize": 5, "mean": 0.5, "top_k": 1}
    traced = network.NetworkModel.from_module(
        nn.Sequential(*layers), sp.zeros(2, 3, 4, 4), **options
    )
    yield "onnx", traced, "images", IMAGES


@sp.no_grad()
def make_repetitive(model):
    """Such weights tend to cancel, so each layer's are scaled to give an output of unit size."""
    for name, x in model.network.body.state_dict().items():
        x.copy_(sp.tensor(np.resize(x.numpy().flat[:PERIOD], tuple(x.shape))))
        if x.ndim > 1:
            x.sub_(x.mean())
            output = model.features(IMAGES, name.removesuffix(".weight"))
            x.div_(float(np.sqrt(np.mean(output**2))))
    first, second = (x["probabilities"]["dark"] for x in model.predict(IMAGES))
    assert abs(first - second) > 0.005, f"{model.architecture} ignores its input"


def write_models(scratch):
    Path("models").mkdir()
    records = {}

    def record(path, examples, data, model):
        options = {"provider": "data/own.py:process"} if model.task == "custom" else {}
        scores = model.evaluate(f"data/{data}", **options)
        scores = {name: x for name, x in scores.items() if "bleu" not in name and name != "classes"}
        records[path.name] = {"examples": examples, "answers": model.predict(examples)}
        records[path.name] |= {"data": f"data/{data}", "options": options, "scores": scores}

    for name, model, data, examples in models(scratch):
        path = Path(f"models/{model.task}.{name}.safetensors")
        if model.task == "classify-images":
            make_repetitive(model)
        model.save(path)
        record(path, examples, data, tasks.load(path))
        if model.task == "classify-images":
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            path.unlink()
    model.export(path := Path("models/network.exported.onnx"))
    record(path, examples, data, tasks.load(path))
    return records


@contextlib.contextmanager
def stopping_at(step):
    def on_step(self, run, loss):
        if run.step == step:
            raise KeyboardInterrupt

    patch = mock.patch.object(sp.training.Callback, "on_step", on_step)
    with patch, contextlib.suppress(KeyboardInterrupt):
        yield


def write_runs(scratch):
    """Each is stopped within an epoch. The weights of an unbroken one are its end."""
    Path("ends").mkdir()
    sp.Snapshot(fitting.fit(scratch / "fit")).save("ends/fit.safetensors")
    with stopping_at(7):
        fitting.fit("fit")
    Path("run.toml").write_text(RUN)
    assert main(["train", "run.toml", "--out", str(scratch / "run")]) == 0
    sp.Snapshot(tasks.load(scratch / "run").network.state_dict()).save("ends/run.safetensors")
    with stopping_at(8):
        main(["train", "run.toml"])
    for lock in Path().glob("*/.lock"):
        lock.unlink()


def write(folder):
    folder.mkdir()  # never over what is there
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(folder):
        Path("data").mkdir()
        write_data()
        records = write_models(Path(scratch))
        lines = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in records.items())
        Path("answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        write_runs(Path(scratch))
        pack_images(read_images("data/images")[[0, 3]], "shards")
        shared = sp.arange(6).reshape(2, 3)
        tensors = {"a": shared, "tied": shared, "half": sp.tensor([0.5, -3]).to(sp.bfloat16)}
        sp.Snapshot(tensors, {"labels": ["猫", None]}).save("snapshot.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
