import json

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, real_data
from PIL import Image
from published_bert import from_hub

import sampan as sp
from sampan import zoo
from sampan.data import read_image
from sampan.nn.parameter import uninitialized
from sampan.zoo.images.published import in_our_names

PHOTOS = ["chelsea.png", "coffee.jpg", "camera.png"]  # in colour, compressed, and grey


def resnet_logits(torch, file, photos):
    """What timm computes for its a1_in1k ResNets, from the published names alone."""
    F = torch.nn.functional
    weights = {name: torch.tensor(x) for name, x in safetensors.numpy.load_file(file).items()}

    def prepared(photo):
        image = Image.open(photo).convert("RGB")
        width, height = int(235 * image.width / image.height), 235  # none of them is tall
        pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC))
        left = round((width - 224) / 2)
        pixels = pixels[6:230, left : left + 224] / 255
        return torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float()

    def unit(x, conv, norm, stride):
        filters = weights[f"{conv}.weight"]
        x = F.conv2d(x, filters, None, stride, filters.shape[-1] // 2)
        kinds = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(x, *(weights[f"{norm}.{kind}"] for kind in kinds))

    x = torch.stack([prepared(photo) for photo in photos]).permute(0, 3, 1, 2)
    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y = x
        for n, each in enumerate([1, stride, 1] if f"{block}.bn3.bias" in weights else [stride, 1]):
            y = unit(y.relu(), f"{block}.conv{n + 1}", f"{block}.bn{n + 1}", each)
        if f"{block}.downsample.0.weight" in weights:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_published_resnets_give_pytorchs_logits(torch, name):
    photos = [real_data(f"photos/{x}") for x in PHOTOS]
    expected = resnet_logits(torch, from_hub(name, "model.safetensors"), photos)
    network, _, preprocessing, classes = zoo.pretrained_network(name)
    pixels = sp.tensor(np.stack([preprocessing.crop(read_image(photo)) for photo in photos]))

    @sp.no_grad()
    def logits(pixels):
        return network(preprocessing.normalize(pixels))

    for function in logits, sp.compile(logits):
        np.testing.assert_allclose(function(pixels).numpy(), expected, rtol=0, atol=1e-3)
    assert "cat" in classes[expected[0].argmax()] or classes[expected[0].argmax()] == "tabby"
    assert classes[expected[2].argmax()] == "tripod"


def zero_weights(name, classes):
    with uninitialized():
        state = zoo.image_network(name, classes).state_dict()
    return {key: np.zeros(x.shape, np.float16) for key, x in state.items() if "batches" not in key}


@pytest.fixture(scope="module")
def googlenet(tmp_path_factory):
    """As torchvision has it, but with three classes, in half precision and without counters."""
    path = tmp_path_factory.mktemp("published") / "googlenet.safetensors"
    extra = {"fc.bias": np.float16([1, 2, 3]), "aux1.fc2.bias": np.zeros(3, np.float16)}
    safetensors.numpy.save_file(zero_weights("googlenet", 3) | extra, path)
    return path


@pytest.fixture
def configured(googlenet, tmp_path):
    """Loads a folder with those weights and a config."""
    (tmp_path / "model.safetensors").hardlink_to(googlenet)

    def load(config, file=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return zoo.pretrained_network(tmp_path / file)

    return load


def test_a_file_is_recognised_by_its_names_and_shapes(googlenet):
    before = sp.get_rng_state()
    network, architecture, preprocessing, classes = zoo.pretrained_network(googlenet)
    assert (architecture, classes) == ("googlenet", ["0", "1", "2"])
    assert preprocessing == zoo.Preprocessing(224, 0.875, "bilinear", (0.5,) * 3, (0.5,) * 3)
    assert_same(network.fc.bias, np.float32([1, 2, 3]))
    assert not network.training
    assert_same(sp.get_rng_state(), before)  # so no time went on initial values


def test_a_thousand_classes_get_imagenets_names(tmp_path):
    safetensors.numpy.save_file(zero_weights("googlenet", 1000), tmp_path / "any.safetensors")
    classes = zoo.pretrained_network(tmp_path, "googlenet").classes
    assert len(set(classes)) == 1000
    assert [classes[n] for n in (0, 281, 967, 999)] == [
        "tench",
        "tabby",
        "espresso",
        "toilet tissue",
    ]


@pytest.mark.parametrize(
    ("names", "file"), [(["a", "1", "c"], ""), ({"0": "a", "2": "c"}, "model.safetensors")]
)
def test_the_config_gives_the_preprocessing_and_the_classes(configured, names, file):
    details = {"input_size": [3, 96, 96], "crop_pct": 0.9, "interpolation": "bicubic"}
    details |= {"mean": [0, 0, 0], "std": [1, 2, 3]}
    config = {"architecture": "googlenet", "pretrained_cfg": details, "label_names": names}
    loaded = configured(config | {"model_args": {"global_pool": "avg", "drop_rate": 0.1}}, file)
    assert loaded.preprocessing == zoo.Preprocessing(96, 0.9, "bicubic", (0, 0, 0), (1, 2, 3))
    assert loaded.network.input_shape == (3, 96, 96)
    assert loaded.classes == ["a", "1", "c"]


def test_repeated_class_names_are_told_apart(configured):
    config = {"architecture": "googlenet", "label_names": ["crane", "hen", "crane"]}
    assert configured(config).classes == ["crane (0)", "hen", "crane (2)"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "vit_base"}, "architecture 'vit_base' is not one .*: resnet18, "),
        (
            {"architecture": "resnet18"},
            r"do not fit resnet18: conv1.weight is missing, and \d+ more",
        ),
        ({"mean": [0.5], "std": [0.5]}, r"conv1.conv.weight has shape \(64, 3, 7, 7\) instead of"),
        ({"label_names": ["a"]}, "label_names in config.json must list the head's 3 classes"),
        ({"input_size": [3, 96, 64]}, "must be square, not 96 x 64"),
        ({"input_size": [3, 10**6, 10**6]}, "size must be from 1 to 4096"),
        ({"crop_pct": 0}, "share must be from 0.25 to 1"),
        ({"crop_mode": "squash"}, "crop_mode is 'squash', and only 'center' is supported"),
        ({"interpolation": "random"}, "interpolation 'random' is none of"),
        ({"std": [1, 0, 1]}, "std positive"),
        ({"pretrained_cfg": 3}, "cannot use config.json"),
        ({"model_args": {"global_pool": "max"}}, "global_pool is 'max'"),
        ({"model_args": {"act_layer": "silu"}}, "changes the architecture's act_layer"),
    ],
)
def test_what_cannot_be_loaded_gives_one_line(configured, tmp_path, change, message):
    with pytest.raises(ValueError, match=message) as caught:
        configured({"architecture": "googlenet"} | change)
    assert str(caught.value).startswith(f"{tmp_path}: ")
    assert "\n" not in str(caught.value)


def test_a_transformers_model_is_refused_before_its_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(ValueError, match=r"for the transformers library; .* timm/resnet50"):
        zoo.pretrained_network(tmp_path)


def test_other_files_are_explained(tmp_path):
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        zoo.pretrained_network(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        zoo.pretrained_network("weights/absent.safetensors")
    (tmp_path / "resnet.pth").touch()
    with pytest.raises(ValueError, match="is a pickle, which could run code"):
        zoo.pretrained_network(tmp_path / "resnet.pth")
    safetensors.numpy.save_file({"w": np.zeros(2)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="names and shapes fit none of these: resnet18, "):
        zoo.pretrained_network(tmp_path)


def test_other_spellings_of_names_are_read():
    filters = sp.randn(2, 3, 7, 7)
    vgg = in_our_names({"pre_logits.fc1.weight": filters, "head.fc.bias": sp.ones(2)})
    assert list(vgg) == ["classifier.0.weight", "classifier.6.bias"]
    assert_same(vgg["classifier.0.weight"], filters.reshape(2, 147))
    assert list(in_our_names({"head.fc.weight": filters})) == ["head.fc.weight"]  # resnetv2's
    assert list(in_our_names({"denselayer12.conv.2.weight": filters})) == [
        "denselayer12.conv2.weight"
    ]


@pytest.mark.parametrize("turned", [False, True])
def test_the_crop_is_central(turned):
    pixels = np.arange(60, dtype=np.uint8).reshape(5, 12)
    preprocessing = zoo.Preprocessing(4, 0.8, mean=(0.0,), std=(0.5,))
    crop = preprocessing.crop(Image.fromarray(pixels.T if turned else pixels))
    assert_same(crop[0].T if turned else crop[0], pixels[:4, 4:8])
    assert_same(preprocessing.normalize(sp.tensor(np.uint8([[[255]]]))), np.float32([[[2]]]))


def test_a_very_thin_image_is_not_enlarged_whole():
    pixels = np.zeros((1, 10**7), np.uint8)
    pixels[0, 10**7 // 2 - 4 : 10**7 // 2 + 4] = 200
    assert_same(
        zoo.Preprocessing().crop(Image.fromarray(pixels)), np.full((3, 224, 224), 200, "u1")
    )
