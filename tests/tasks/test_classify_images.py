import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import sampan as sp
from sampan import tasks, zoo
from sampan.cli import main
from sampan.formats import Snapshot
from sampan.formats.pretrained import Pretrained
from sampan.tasks import classify_images
from sampan.tasks.classify_images import Settings
from sampan.tasks.classify_images.confusion import ConfusionPicture
from sampan.tasks.classify_images.settings import Survey, for_new_network, for_training
from sampan.training import Trainer
from sampan.training.trainer import Loop

pytestmark = pytest.mark.on_numpy

HALVES = {"top": np.s_[:4], "bottom": np.s_[4:], "left": np.s_[:, :4], "right": np.s_[:, 4:]}


def picture(label, seed=0):
    """Grey noise of 8 x 8, with one half brighter."""
    pixels = np.random.default_rng(seed).integers(0, 60, (8, 8), np.uint8)
    pixels[HALVES[label]] += 180
    return Image.fromarray(pixels)


def folders(root, labels, count=10, save=Image.Image.save):
    for label in labels:
        (root / label).mkdir(parents=True)
        for number in range(count):
            save(picture(label, number), root / label / f"{number}.png")
    return root


def save_as_photo(image, path):
    """Large, coloured, and stored on its side with a note that says so."""
    exif = Image.Exif()
    exif[0x0112] = 6
    large = image.resize((90, 70 + int(path.stem))).transpose(Image.Transpose.ROTATE_90)
    tinted = Image.merge("RGB", (large, large, large.point(lambda x: x // 2)))
    tinted.save(path.with_suffix(".JPG"), exif=exif)


def train(files, out, valid=None, **settings):
    usual = {"model": "mlp", "steps": 12, "batch_size": 9, "device": "cpu"}
    return classify_images.train(files, out, valid, **{**usual, **settings})


def labels_of(model, images, **settings):
    return [answer["label"] for answer in model.predict(images, **settings)]


def weights(model):
    return {name: x.numpy() for name, x in model.network.state_dict().items()}


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return folders(tmp_path_factory.mktemp("data"), ["top", "bottom", "left"])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(data, out)
    return out


@pytest.fixture(scope="module")
def model(run):
    return tasks.load(run, "cpu")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder as timm writes it."""
    folder = tmp_path_factory.mktemp("published")
    sp.manual_seed(0)
    tensors = zoo.image_network("resnet18", 12).state_dict()
    arrays = {name: x.numpy() for name, x in tensors.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    config = {"architecture": "resnet18", "label_names": [f"kind {n}" for n in range(12)]}
    config["pretrained_cfg"] = {"input_size": [3, 16, 16], "crop_pct": 0.8}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_last_batch_of_one_is_left_out_and_answers_are_alike_in_any_batch(
    data, tmp_path, monkeypatch
):
    trainers, fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda x, *a, **k: trainers.append(x) or fit(x, *a, **k))
    # Of 27 images, batches of 13 leave one, whose last maps would have one value a channel.
    model, scores = train(data, tmp_path, model="convnet", size=2, batch_size=13, steps=30)
    assert (scores["accuracy"], scores["examples"]) == (1, 3)
    assert [row["count"] for row in scores["classes"].values()] == [1, 1, 1]
    assert trainers[0]._steps._whole_update.traces == 1

    labels = ["top", "left", "bottom", "left"]
    images = [picture(label, 99) for label in labels]
    together, loaded = model.predict(images), tasks.load(tmp_path, "cpu")
    assert [answer["label"] for answer in together] == labels
    for image, answer in zip(images, together, strict=True):
        (alone,) = loaded.predict([image])
        assert alone["probabilities"] == pytest.approx(answer["probabilities"], abs=2e-6)
        assert sum(alone["probabilities"].values()) == pytest.approx(1, abs=2e-6)


def test_small_grey_images_are_not_mirrored(tmp_path):
    model, scores = train(folders(tmp_path / "data", ["left", "right"]), tmp_path / "run")
    assert scores["loss"] < 0.2
    assert labels_of(model, [picture("left"), picture("right")], ten_crop=True) == ["left", "right"]


@pytest.mark.parametrize(
    ("side", "is_grey", "expected"),
    [
        (28, True, {"model": "convnet", "size": 28, "flip": False, "shift": 1, "crop": "whole"}),
        (32, False, {"model": "resnet20", "size": 32, "flip": True, "shift": 4, "lr": 0.1}),
        (170, False, {"model": "resnet18", "size": 224, "least_area": 0.08, "crop": "centre"}),
    ],
)
def test_defaults_follow_the_images(side, is_grey, expected):
    survey = Survey(50_000, side, is_grey, (0.5,) * 3, (0.2,) * 3)
    settings = for_new_network(Settings(), survey)
    settings = for_training(settings, survey, zoo.image_network(settings.model, 2), is_new=True)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_photos_are_upright_in_training_and_in_predicting(tmp_path):
    labels = ["top", "bottom"]
    photos = folders(tmp_path / "my photos", labels, save=save_as_photo)
    with pytest.warns(UserWarning, match=r"18 photographs.*my photos' --model timm/resnet18"):
        model, _ = train(photos, tmp_path / "run", size=8, crop="centre")
    assert labels_of(model, [picture(label).resize((80, 70)) for label in labels]) == labels

    paths = [photos / label / "0.JPG" for label in labels]
    assert labels_of(model, paths) == labels
    with Image.open(paths[0]) as opened:
        assert model.predict([opened]) == model.predict([np.rot90(opened, -1)])
    assert model.evaluate(photos)["accuracy"] == 1

    paths[0].write_bytes(paths[0].read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"top.0\.JPG is damaged.*skip_unreadable"):
        train(photos, tmp_path / "failed", model=tmp_path / "run")
    assert not (tmp_path / "failed").exists()


def test_predict_takes_any_form_of_an_image(model, data):
    path, image = data / "left" / "0.png", picture("left")
    pixels = np.asarray(image)
    forms = [str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), image, pixels]
    forms += [image.convert("RGBA"), Image.fromarray(pixels.astype(np.uint16) * 257), pixels / 255]
    forms += [np.stack([pixels] * 3, -1), sp.tensor(pixels[None])]
    (expected,) = model.predict([path])
    for answer in model.predict(forms):
        assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=2e-6)
    assert labels_of(model, np.stack([pixels] * 2)) == ["left", "left"]
    assert model.predict([]) == []
    for single in (path, str(path), image, pixels, np.stack([pixels] * 3, -1)):
        with pytest.raises(TypeError, match="a list of examples"):
            model.predict(single)
    with pytest.raises(ValueError, match="image 2 is not a readable"):
        model.predict([image, b"not an image"])
    with pytest.raises(ValueError, match="image 1: pixels must lie from 0 to 255"):
        model.predict([pixels - 100.0])


def test_the_command_names_each_file_in_order(run, data, tmp_path, capsys):
    command = ["predict", str(run), str(data / "top" / "3.png"), str(data / "left")]
    names = [command[2], *(str(data / "left" / f"{n}.png") for n in range(10))]
    assert main([*command, "--set", "top_k=2"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [x[:2] for x in lines] == [[x, Path(x).parent.name] for x in names]
    assert all(len(x) == 5 and float(x[2]) > float(x[4]) for x in lines)

    assert main([*command, "--json"]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (first["input"], first["label"], len(first["probabilities"])) == (names[0], "top", 3)

    assert main([*command, "--set", "top_k=2", "--out", str(tmp_path / "out.csv")]) == 0
    header, *rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["input", "label", "probability", "label_2", "probability_2"]
    assert [(x[0], x[1], x[3]) for x in rows] == [(x[0], x[1], x[3]) for x in lines]


def test_features_are_a_layers_output(model, run, data, tmp_path, capsys):
    paths = [data / "top" / f"{n}.png" for n in range(10)]
    rule, w = model.network.preprocessing, weights(model)
    pixels = np.stack([picture("top", n) for n in range(10)]).reshape(10, 64)
    first = (pixels / 255 - rule.mean) / rule.std @ w["body.fc1.weight"].T + w["body.fc1.bias"]
    last = (first.clip(0) @ w["body.fc2.weight"].T + w["body.fc2.bias"]).clip(0)
    np.testing.assert_allclose(model.features(paths), last, atol=1e-4)

    command = ["predict", str(run), str(data / "top"), "--out", str(tmp_path / "x.npy")]
    assert main([*command, "--set", "layer=fc1"]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), first, atol=1e-4)
    printed = model.predict_files(data / "top", layer="fc1")
    np.testing.assert_allclose(printed.outputs[9]["features"], first[9], atol=1e-4)
    name, numbers = list(printed.lines)[9].split("\t")
    assert (name, len(numbers.split())) == (str(paths[9]), 512)

    assert main([*command, "--set", "layer=fc9"]) == main(command) == 1
    wrong, missing = capsys.readouterr().err.splitlines()
    assert wrong.endswith("there are: embedding, flatten, fc1, relu1, fc2, relu2, fc3")
    assert "features" in missing


def test_scores_match_classes_by_name(model, tmp_path):
    root = folders(tmp_path / "test", ["top", "right"], count=2)
    picture("left").save(root / "top" / "mislabelled.png")
    scores = model.evaluate(root)
    assert (scores["accuracy"], scores["examples"], scores["unseen"]) == (2 / 5, 5, 2)
    assert scores["classes"]["top"]["recall"] == 2 / 3
    assert "top5_accuracy" not in scores
    shares = [x["probabilities"]["top"] for x in model.predict(sorted(root.glob("top/*")))]
    assert scores["loss"] == pytest.approx(-np.log(shares).mean(), abs=1e-4)

    (tmp_path / "numbered.txt").write_text(f"test/top/0.png {model.classes.index('top')}\n")
    assert model.evaluate(tmp_path / "numbered.txt")["accuracy"] == 1
    shutil.rmtree(root / "top")
    with pytest.raises(ValueError, match="such as 'right', is one of the model's"):
        model.evaluate(root)


def test_an_unreadable_image_is_named_or_else_skipped_and_counted(model, data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data")
    (root / "left" / "4.png").write_bytes(b"\x89PNG")
    for use in (model.evaluate, model.predict_files, lambda x: train(x, tmp_path / "failed")):
        with pytest.raises(ValueError, match=r"left.4\.png is not a readable.*skip_unreadable"):
            use(root)

    def skipping(use, *arguments, **settings):
        with pytest.warns(UserWarning, match=r"skipped 1 of 30 images .*4\.png"):
            return use(root, *arguments, skip_unreadable=True, **settings)

    scores = skipping(model.evaluate)
    assert (scores["accuracy"], scores["examples"], scores["skipped"]) == (1, 29, 1)
    outputs = skipping(model.predict_files).outputs
    expected = ["bottom"] * 10 + ["left"] * 4 + [None] + ["left"] * 5 + ["top"] * 10
    assert [output["label"] for output in outputs] == expected
    assert "not a readable" in outputs[14]["error"]
    features = skipping(model.predict_files, layer="fc3").array
    assert np.isnan(features).any(1).nonzero()[0].tolist() == [14]
    assert skipping(train, tmp_path / "run")[1]["accuracy"] == 1


def test_a_continued_run_adds_classes_or_takes_a_new_head(model, run, tmp_path):
    more = folders(tmp_path / "more", ["right", "left"])
    grown, _ = train(more, tmp_path / "grown", model=run, steps=1, lr=0)
    assert grown.classes == (*model.classes, "right")
    for name, old in weights(model).items():
        np.testing.assert_array_equal(weights(grown)[name][: len(old)], old)

    tuned, scores = train(more, tmp_path / "tuned", model=run, new_head=True)
    assert (tuned.classes, scores["accuracy"]) == (("left", "right"), 1)
    assert (weights(tuned)["body.fc1.weight"] != weights(model)["body.fc1.weight"]).any()
    with pytest.raises(ValueError, match="size cannot change"):
        train(more, tmp_path / "other", model=run, size=16)


def test_the_rate_of_fine_tuning_follows_the_scale_of_the_weights(run):
    source, survey = tasks.load(run, "cpu"), Survey(100, 8, True, (0.5,) * 3, (0.2,) * 3)
    rates = []
    for _ in range(2):
        given = source.settings.continued({"new_head": False})
        rates.append(for_training(given, survey, source.network.body, is_new=False).lr)
        with sp.no_grad():
            for parameter in source.network.parameters():
                parameter.mul_(10)
    assert rates[1] == pytest.approx(10 * rates[0])


def test_a_resumed_run_ends_as_an_unbroken_one(data, tmp_path, monkeypatch):
    settings = {"steps": 8, "save_every": 1, "shift": 1, "flip": True}
    unbroken, _ = train(data, tmp_path / "unbroken", **settings)
    learn = Loop._learn

    def fail_within_an_epoch(self, group):
        if self.run.step == 5:
            raise KeyboardInterrupt
        learn(self, group)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_learn", fail_within_an_epoch)
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path / "broken", **settings)
    resumed, _ = train(data, tmp_path / "broken", resume=True, **settings)
    np.testing.assert_equal(weights(resumed), weights(unbroken))


def test_a_published_network_predicts_with_no_training(published, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "noise.png")
    model, (network, _, rule, classes) = tasks.load(published), zoo.pretrained_network(published)
    places = [(0, 0), (0, 14), (4, 0), (4, 14), (2, 7)]
    crops = [x[y : y + 16, z : z + 16] for x in (pixels, pixels[:, ::-1]) for y, z in places]
    with sp.no_grad():
        logits = network(rule.normalize(sp.tensor(np.stack(crops).transpose(0, 3, 1, 2)))).numpy()

    for ten_crop, shares in [(False, softmax(logits[4])), (True, softmax(logits).mean(0))]:
        (answer,) = model.predict([path], ten_crop=ten_crop)
        expected = {classes[n]: shares[n] for n in np.argsort(-shares)[:5]}
        assert list(answer["probabilities"]) == list(expected)
        assert answer["probabilities"] == pytest.approx(expected, rel=1e-4)

    fifth, sixth = np.argsort(-logits[4])[4:6]
    (tmp_path / "test.txt").write_text(f"noise.png {fifth}\nnoise.png {sixth}\n")
    scores = model.evaluate(tmp_path / "test.txt")
    assert (scores["accuracy"], scores["top5_accuracy"]) == (0, 0.5)
    with pytest.raises(ValueError, match=r"layer1, layer2, layer2\.0, layer2\.1, layer3, .*inside"):
        model.features([path], "layer2.7")


def test_a_frozen_body_stays_as_published_and_the_model_needs_only_its_file(
    published, data, tmp_path
):
    source = shutil.copytree(published, tmp_path / "source")
    tuned, _ = train(data, tmp_path / "run", model=source, steps=2, size=8, keep=1)
    shutil.rmtree(source)
    loaded = tasks.load(tmp_path / "run")
    assert (loaded.classes, loaded.network.preprocessing.size) == (("bottom", "left", "top"), 8)
    assert loaded.network.preprocessing == tuned.network.preprocessing
    before, after = safetensors.numpy.load_file(published / "model.safetensors"), weights(loaded)
    changed = [name for name, x in before.items() if not np.array_equal(after[f"body.{name}"], x)]
    assert sorted(changed) == ["fc.bias", "fc.weight"]
    assert after["body.fc.bias"].all()


def test_only_what_cannot_be_a_local_path_is_asked_of_the_hub(published, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        Pretrained, "_fetch", lambda x, file: asked.append(x.name) or published / file
    )
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for slip in ("runs/typo", "typo", "a/b/c", "gone/model.safetensors", "runs"):
        with pytest.raises(FileNotFoundError, match=Path(slip).name):
            tasks.load(slip)
    assert not asked
    assert tasks.load("timm/resnet18.a1_in1k").classes[0] == "kind 0"
    assert set(asked) == {"timm/resnet18.a1_in1k"}


@pytest.mark.parametrize(
    "damage",
    [
        {"architecture": "resnet152"},
        {"architecture": None},
        {"classes": ["a", "a", "b"]},
        {"classes": ["a"]},
        {"preprocessing": {"size": 4096, "mean": [0.5], "std": [0.5]}},
        {"preprocessing": {"size": 8, "mean": [0.5], "std": [0]}},
        {"preprocessing": {"size": 8.0, "mean": [0.5], "std": [0.5]}},
        {"preprocessing": []},
    ],
)
def test_a_damaged_model_gets_one_line(damage, run, data, tmp_path, capsys):
    snapshot = Snapshot.load(run / "model.safetensors")
    Snapshot(snapshot.tensors, snapshot.metadata | damage).save(tmp_path / "model.safetensors")
    assert main(["predict", str(tmp_path), str(data)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is a damaged model" in line


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet21"}, "no run or network 'resnet21'.*resnet20"),
        ({"model": "alexnet", "size": 20}, "alexnet needs a size of 63 or more, not 20"),
        ({"freeze": True}, "freeze needs trained weights"),
        ({"least_area": 0.5}, "least_area is for crop=centre"),
        ({"layer": "fc1"}, "layer is for predict"),
        ({"confusion": "matrix.txt"}, r"must name a \.png"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message, data, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(data, tmp_path, **settings)


def noise_with_random_labels(root, count, copies):
    """Nothing can be learnt of these but by heart. Copies have names of their own."""
    rng = np.random.default_rng(0)
    for number in range(count):
        image, folder = Image.fromarray(rng.integers(0, 256, (8, 8), "u1")), root / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            image.save(folder / f"{number}-{copy}.png")
    return root


BY_HEART = {"steps": 40, "batch_size": 6, "shift": 0, "held_out": 0.5}  # one epoch of the 240


def test_neither_copies_nor_what_a_parent_learnt_are_held_out(tmp_path):
    root = noise_with_random_labels(tmp_path / "data", 80, copies=6)
    parent, scores = train(root, tmp_path / "parent", **BY_HEART)
    assert scores["examples"] == 240
    learnt = 2 * parent.evaluate(root)["accuracy"] - scores["accuracy"]
    assert scores["accuracy"] < 0.7 < 0.9 < learnt

    settings = {"model": tmp_path / "parent", "held_out": 0.5, "seed": 1, "steps": 1, "lr": 0}
    _, scores = train(root, tmp_path / "child", **settings)
    assert scores["examples"] == 120  # half of what is new to it
    assert scores["accuracy"] < 0.7


def test_training_images_are_left_out_of_validation(data, tmp_path, capsys):
    valid = folders(tmp_path / "valid", ["top", "left"], count=2)
    with pytest.warns(UserWarning, match="no validation scores"):
        assert train(data, tmp_path / "unscored", valid, steps=1)[1] == {}
    picture("top", 99).save(valid / "top" / "new.png")
    assert train(data, tmp_path / "run", valid, steps=1)[1]["examples"] == 1
    assert "80.0% of the validation data is left out" in capsys.readouterr().err


def test_numbers_that_become_new_classes_are_warned_of(run, data, tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"{x} 2\n" for x in data.glob("*/*")))
    with pytest.warns(UserWarning, match="label 2 becomes a new class; .* model's 'top'"):
        assert (
            train(tmp_path / "list.txt", tmp_path / "run", model=run, steps=1)[0].classes[3] == "2"
        )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_any_name_keeps_to_its_column(tmp_path, capsys):
    root = folders(tmp_path / "data", ["top", "left"])
    folder = (root / "top").rename(root / os.fsdecode(b"caf\xe9"))
    path = (folder / "0.png").rename(folder / "a\tb\nc.png")
    train(root, tmp_path / "run")
    assert main(["predict", str(tmp_path / "run"), str(path), "--set", "top_k=1"]) == 0
    name, label, _ = capsys.readouterr().out.split("\t")
    assert (name, label) == (rf"{root}/caf\xe9/a\tb\nc.png", r"caf\xe9")


def test_damaged_published_weights_are_explained(published, data, tmp_path):
    folder = shutil.copytree(published, tmp_path / "copy")
    path = folder / "model.safetensors"
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(arrays | {"fc.bias": arrays["fc.bias"] * np.nan}, path)
    with pytest.raises(FloatingPointError, match="not finite"):
        tasks.load(folder).predict([picture("top")])
    os.truncate(path, 1000)
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        train(data, tmp_path / "run", model=folder)
    pickled = path.rename(folder / "pytorch_model.bin")
    for name, message in [(pickled, "is a pickle"), (folder, r"has no model\.safetensors")]:
        with pytest.raises(ValueError, match=message):
            tasks.load(name)


def test_one_class_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs two classes"):
        train(folders(tmp_path / "data", ["top"]), tmp_path / "run")


def texts_in(path):
    return [x.text for x in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_a_confusion_matrix_has_the_counts_and_keeps_names_as_text(model, data, tmp_path):
    pytest.importorskip("matplotlib", reason="install the plot extra")
    path, names = tmp_path / "matrix.svg", ["$5 to $10", "猫"]
    true, predicted = [0] * 20 + [1] * 19, [0] * 17 + [1] * 15 + [0] * 7
    ConfusionPicture(str(path)).draw([names[n] for n in predicted], [names[n] for n in true])
    texts = texts_in(path)
    assert [texts.count(name) for name in names] == [2, 2]
    assert [x for x in texts if x in ("17", "3", "7", "12")] == ["17", "3", "7", "12"]

    model.evaluate(data, confusion=path)
    assert {"30 of 30 right", "top", "left", "bottom"} <= set(texts_in(path))


@pytest.mark.parametrize(
    ("labels", "flip"), [(["left", "right"], False), (["top", "bottom"], True)]
)
def test_images_are_not_mirrored_where_that_changes_their_class(tmp_path, labels, flip):
    def tinted(image, path):
        Image.merge("RGB", (image, image, image.point(lambda x: x // 2))).save(path)

    model, _ = train(folders(tmp_path / "data", labels, save=tinted), tmp_path / "run", steps=1)
    assert model.settings.flip is flip
