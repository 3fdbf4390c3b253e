import hashlib
import pickle

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn, zoo
from sampan.compat.vision import models, networks
from sampan.nn.parameter import uninitialized

pytestmark = pytest.mark.on_numpy

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32)


def shapes(network):
    return [(name, tuple(x.shape)) for name, x in network.state_dict().items()]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("torchvision.models", reason="torchvision is the oracle")


@pytest.mark.parametrize("name", models.list_models())
def test_names_and_files_are_torchvisions(peer, name):
    options = {"init_weights": False} if name == "googlenet" else {}
    with uninitialized(), pytest.importorskip("torch").device("meta"):
        ours, theirs = models.get_model(name, **options), peer.get_model(name, **options)
    assert shapes(ours) == shapes(theirs)
    assert list(dict(ours.named_children())) == list(dict(theirs.named_children()))
    for version, weights in models.get_model_weights(name).__members__.items():
        expected = peer.get_model_weights(name)[version]
        assert (weights.url, repr(type(weights))) == (expected.url, repr(type(expected)))
        assert [weights.transforms().resize_size] == expected.transforms().resize_size
        assert weights.meta["categories"] == expected.meta["categories"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18", {"zero_init_residual": True}),
        ("resnext50_32x4d", {"replace_stride_with_dilation": [False, False, True]}),
        ("alexnet", {"dropout": 0}),
        ("densenet121", {}),
        (
            "googlenet",
            {"transform_input": True, "init_weights": True, "dropout": 0, "dropout_aux": 0},
        ),
        ("mobilenet_v2", {"width_mult": 0.35, "dropout": 0}),
    ],
)
def test_initial_weights_and_results_are_torchvisions(peer, name, options):
    torch = pytest.importorskip("torch")
    sp.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (x.get_model(name, num_classes=100, **options) for x in (models, peer))
    state = {key: x.numpy().copy() for key, x in theirs.state_dict().items()}
    for key, value in ours.state_dict().items():
        sizes = [np.sqrt(np.mean(np.square(x))) for x in (value.numpy(), state[key])]
        np.testing.assert_allclose(*sizes, 4 / value.numel() ** 0.5, err_msg=key)
    ours.load_state_dict({key: sp.tensor(x) for key, x in state.items()})
    with sp.no_grad(), torch.no_grad():
        found = ours.double()(sp.tensor(IMAGES).double())
        expected = theirs.double()(torch.tensor(IMAGES).double())
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "options"), [("resnet18", {}), ("resnet50", {}), ("googlenet", {"aux_logits": False})]
)
def test_results_are_the_zoos(name, options):
    with uninitialized():
        ours, theirs = models.get_model(name, **options), zoo.image_network(name)
    assert shapes(ours) == shapes(theirs)
    noise = np.random.default_rng(0).standard_normal(2**22, np.float32)
    for key, x in theirs.named_parameters():
        values = noise[len(key) :][: x.numel()].reshape(x.shape) / x[0].numel() ** 0.5
        x.data = sp.tensor(values)
    ours.load_state_dict(theirs.state_dict())
    with sp.no_grad():
        images = sp.tensor(IMAGES[:1, :, :33, :33])
        assert_close(ours.eval()(images), theirs.eval()(images))


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
        lambda: models.MobileNetV2(5, 0.25, [(1, 16, 1, 2), (3, 24, 2, 2)]),
        lambda: models.ResNet(networks.BasicBlock, [1] * 4, 5),
    ],
)
def test_every_parameter_gets_a_gradient(build):
    network = build()
    logits = network(sp.tensor(IMAGES))
    nn.functional.cross_entropy(logits, sp.tensor([1, 4])).backward()
    assert logits.shape == (2, 5)
    assert all(x.grad.numpy().any() for x in network.parameters())


def test_published_weights_come_from_the_cache_or_the_server(tmp_path, served, monkeypatch):
    torch, (folder, address) = pytest.importorskip("torch"), served
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(models, "WEIGHTS_URL", address)
    weights = models.get_weight("MobileNet_V2_Weights.DEFAULT")
    assert pickle.loads(pickle.dumps(weights)) is models.MobileNet_V2_Weights.IMAGENET1K_V2
    with pytest.raises(OSError, match=r"cannot download .*; put a copy at .*hub/checkpoints"):
        models.mobilenet_v2(pretrained=True)

    with uninitialized():
        entries = [x for x in shapes(models.mobilenet_v2()) if "num_batches" not in x[0]]
    state = {key: torch.full(shape, float(n)) for n, (key, shape) in enumerate(entries)}
    torch.save(state, path := folder / weights.value)
    with pytest.raises(OSError, match="came damaged"):
        models.mobilenet_v2(weights="DEFAULT")
    name = f"mobilenet_v2-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(weights, "_value_", name)
    path.rename(folder / name)
    for _ in range(2):
        loaded = models.mobilenet_v2(weights=weights).state_dict()
        assert_close({key: loaded[key] for key in state}, state)
        (folder / name).unlink(missing_ok=True)
    with pytest.raises(TypeError, match="not one of ResNet18_Weights"):
        models.resnet18(weights=weights)
    with pytest.raises(ValueError, match="num_classes=1000"):
        models.mobilenet_v2(weights=weights, num_classes=10)


def test_a_program_imports_torchvision(sampan_run):
    result = sampan_run(
        """
        import torchvision.models as models
        print("resnet18" in models.__dict__, models.list_models(include="vgg19*", exclude="*bn"))
        import torchvision
        import torchvision.transforms.functional as TF
        from torchvision import datasets, transforms
        from torchvision.datasets.folder import default_loader
        from torchvision.models.resnet import BasicBlock, ResNet18_Weights
        from torchvision.transforms import v2
        from torchvision.utils import save_image

        prepare = transforms.Compose([v2.RandAugment(), ResNet18_Weights.DEFAULT.transforms()])
        image, _ = datasets.__dict__["FakeData"](transform=prepare)[0]
        save_image(TF.hflip(image), "image.png")
        print(tuple(torchvision.io.read_image("image.png").shape))
        """
    )
    assert (result.stdout, result.stderr) == ("True ['vgg19']\n(3, 224, 224)\n", "")
