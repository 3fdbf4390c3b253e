"""Published definitions and trained models. SAMPAN_TEST_DATA names the folder that has them."""

import os

import numpy as np
import pytest
from caffe_files import normal, opencv, run
from helpers import EFFORT, assert_close, real_data

import sampan as sp
from sampan.formats import caffe
from sampan.nn import functional as F

LENET = "lenet/lenet.prototxt", "lenet/lenet_iter_10000.caffemodel"
CIFAR = "cifar10/cifar10_quick.prototxt", "cifar10/cifar10_quick_iter_5000.caffemodel"
P_NET = "mtcnn/det1.prototxt", "mtcnn/det1.caffemodel"
R_NET = "mtcnn/det2.prototxt", "mtcnn/det2.caffemodel"
costly = pytest.mark.skipif(EFFORT < 2, reason="it is costly; set SAMPAN_TEST_EFFORT to 2 or more")


def paths(names):
    return [real_data(f"caffe/{name}") for name in names]


@pytest.mark.parametrize(
    ("files", "shape", "scale", "outputs"),
    [
        (LENET, (3, 1, 28, 28), 0.5, ["ip2", "prob"]),
        (CIFAR, (3, 3, 32, 32), 60, ["ip2", "prob"]),
        (P_NET, (1, 3, 12, 12), 0.5, ["conv4-2", "prob1"]),
        (P_NET, (2, 3, 37, 50), 0.5, ["conv4-2", "prob1"]),
        (R_NET, (3, 3, 24, 24), 0.5, ["conv5-2", "prob1"]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda net: net, pytest.param(sp.compile, marks=costly)])
def test_trained_models_agree_with_opencv(wrap, files, shape, scale, outputs):
    x = normal(*shape) * scale
    results = run(wrap(caffe.load(*paths(files))), x, outputs=outputs)
    for result, expected in zip(results, opencv(*paths(files), {"data": x}, outputs), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize(("files", "shape"), [(LENET, (1, 28, 28)), (CIFAR, (3, 32, 32))])
def test_a_caffemodel_holds_its_definition(files, shape):
    definition, weights = paths(files)
    with pytest.raises(ValueError, match=rf"give input_shape=\({shape[0]}, HEIGHT, WIDTH\)"):
        caffe.load(weights)
    x = normal(2, *shape)
    expected = run(caffe.load(definition, weights), x, outputs="ip2")
    assert_close(run(caffe.load(weights, input_shape=shape), x), expected)


def test_lenet_reads_digits():
    if not (folder := os.environ.get("SAMPAN_TEST_MNIST")):
        pytest.skip("SAMPAN_TEST_MNIST names no folder of MNIST's files")
    images = np.fromfile(f"{folder}/t10k-images-idx3-ubyte", np.uint8, 784_000, offset=16)
    labels = np.fromfile(f"{folder}/t10k-labels-idx1-ubyte", np.uint8, 1000, offset=8)
    pixels = np.float32(images.reshape(-1, 1, 28, 28) / 256)
    assert (run(caffe.load(*paths(LENET)), pixels).argmax(1).numpy() == labels).sum() == 990


def assert_a_step_helps(net, optimizer, objective):
    @sp.compile
    def step():
        optimizer.zero_grad()
        objective().backward()
        optimizer.step()

    def measure():
        net.eval()
        with sp.no_grad():
            return objective().item()

    before, weights = measure(), [x.detach().clone() for x in net.parameters()]
    net.train()
    step()
    assert measure() < before
    assert all((old != new).any() for old, new in zip(weights, net.parameters(), strict=True))


@costly
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lenet/lenet_solver", (1, 28, 28)),
        ("cifar10/cifar10_full_solver", (3, 32, 32)),
        ("alexnet/solver", (3, 227, 227)),
        ("googlenet/solver", None),
    ],
)
def test_a_solver_takes_a_step(name, shape):
    solver = caffe.read_solver(real_data(f"caffe/{name}.prototxt"))
    model = solver.read_model(input_shape=shape)
    blobs = {"data": sp.randn(2, *model.input_shapes["data"]), "label": sp.tensor([3, 7])}
    optimizer = solver.optimizer(model.net, model.multipliers)
    assert_a_step_helps(model.net, optimizer, lambda: model.loss(**blobs))


@costly
@pytest.mark.parametrize("name", ["alexnet", "googlenet"])
def test_a_deployed_definition_takes_a_step(name):
    model = caffe.read_model(real_data(f"caffe/{name}/deploy.prototxt"))
    net, x, labels = model.net, sp.randn(2, *model.input_shapes["data"]), sp.tensor([3, 7])
    optimizer = sp.optim.SGD(net.parameters(), lr=0.01)
    assert_a_step_helps(net, optimizer, lambda: F.nll_loss(net(x).log(), labels))
