import json

import pytest
from compare_image_networks import IMAGENET, LAYOUTS, layout
from helpers import EFFORT, assert_close, assert_same

import sampan as sp
from sampan import nn, optim, zoo
from sampan.nn import functional as F
from sampan.nn.parameter import uninitialized

SMALL = ["mlp", "lenet", "convnet", "cifar_alexnet", "resnet20"]
# With the sizes to train them at. These take minutes, so they need SAMPAN_TEST_EFFORT=2 or more.
LARGE = {
    "cifar_vgg": 32,
    "resnet18": 64,
    "resnetv2_18": 64,
    "alexnet": 64,
    "vgg11_bn": 32,
    "densenet121": 64,
    "googlenet": 64,
    "inception_v4": 107,
}


def without_values(name, *args):
    with uninitialized():
        return zoo.image_network(name, *args)


@pytest.mark.parametrize("name", IMAGENET)
def test_names_shapes_and_count_are_the_peers(name):
    assert layout(without_values(name)) == json.loads(LAYOUTS.read_text())[name]


@pytest.mark.parametrize("depth", [20, 32, 44, 56, 110])
def test_a_cifar_resnet_is_as_deep_as_its_name_says(depth):
    weights = without_values(f"resnet{depth}").named_parameters()
    assert sum(x.ndim > 1 and "downsample" not in name for name, x in weights) == depth


@pytest.mark.parametrize(
    ("name", "count"),
    [("lenet", 431_080), ("cifar_alexnet", 89_578), ("resnet20", 272_474)],  # as in Caffe and SINGA
)
def test_small_networks_have_their_usual_size(name, count):
    assert layout(without_values(name))["parameters"] == count


@pytest.mark.parametrize("name", [*SMALL, "cifar_vgg"])
@pytest.mark.parametrize("size", [(1, 1), (9, 22), (19, 16)])
def test_small_networks_take_any_size_and_channels(name, size):
    network = without_values(name, 7, 2, size).eval()
    assert network.input_shape == (2, *size)
    with sp.no_grad():
        assert network(sp.ones(1, 2, *size)).shape == (1, 7)


@pytest.mark.parametrize("name", SMALL)
def test_initial_logits_neither_vanish_nor_explode(name):
    network = zoo.image_network(name)
    assert 0.1 < network(sp.randn(2, *network.input_shape)).std().item() < 3


def assert_trains_compiled(name, size):
    """The first loss is the eager one, and two steps reach every parameter."""
    network = zoo.image_network(name, 3, 1, size)
    images, labels = sp.randn(4, 1, size, size), sp.tensor([0, 1, 2, 0])
    optimizer = optim.SGD(network.parameters(), lr=1e-3)

    @sp.compile
    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    sp.manual_seed(1)
    with sp.no_grad():
        expected = F.cross_entropy(network(images), labels)
    sp.manual_seed(1)
    assert_close(step(), expected, 1e-3)
    assert step().isfinite()  # a residual branch starts at zero, and has no gradient until now
    assert [name for name, x in network.named_parameters() if not x.grad.abs().max() > 0] == []


if EFFORT >= 2:

    @pytest.mark.parametrize(("name", "size"), LARGE.items())
    def test_a_large_network_trains_compiled(name, size):
        assert_trains_compiled(name, size)


@pytest.mark.on_numpy
@pytest.mark.parametrize("name", SMALL)
def test_a_small_network_trains_compiled(name):
    assert_trains_compiled(name, 8)


@pytest.mark.parametrize("name", ["lenet", "cifar_vgg", "resnetv2_18", "googlenet"])
def test_the_head_can_be_replaced(name):
    network = without_values(name, 4, 1, 16).eval()
    others = {key: x for key, x in network.named_parameters() if network.head_name not in key}
    network.replace_head(6)
    head = network.get_submodule(network.head_name)
    assert network.num_classes == 6
    assert head.weight.std() > 0
    assert not head.training
    assert all(others.get(key, x) is x for key, x in network.named_parameters())
    assert network(sp.ones(1, 1, 16, 16)).shape == (1, 6)


def test_a_new_head_has_the_dtype_and_device_of_the_old(device):
    network = zoo.image_network("mlp", size=2).to(device, sp.float16)
    network.replace_head(2)
    assert (network.fc3.weight.device, network.fc3.weight.dtype) == (device, sp.float16)


@pytest.mark.parametrize("name", SMALL)
def test_the_feature_layer_feeds_the_head(name):
    network = zoo.image_network(name, size=8).eval()
    names = [network.feature_name, ""]
    features, logits = nn.utils.layer_outputs(
        network, names, sp.randn(2, *network.input_shape)
    ).values()
    assert_same(network.get_submodule(network.head_name)(features), logits)


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match=r"no image network 'resnet19'; choose mlp, .*resnet18"):
        zoo.image_network("resnet19")
    with pytest.raises(ValueError, match=r"lenet: num_classes 0, .* must all be positive"):
        zoo.image_network("lenet", 0)
    with pytest.raises(ValueError, match="num_classes must be positive, not 0"):
        without_values("mlp").replace_head(0)


def test_only_building_without_values_skips_the_random_draws():
    before = sp.get_rng_state()
    without_values("resnet20")
    assert_same(sp.get_rng_state(), before)
    assert nn.Linear(4, 4).weight.std() > 0
