"""Small Caffe files for tests, and OpenCV's answers for them."""

import numpy as np
import pytest

import sampan as sp
from sampan.formats.caffe.schema import SCHEMA

RNG = np.random.default_rng(0)


def layer(type, settings="", bottoms="data", tops="y", name=None):
    blobs = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    name = name or tops.split()[0]
    return f'layer {{ name: "{name}" type: "{type}" {" ".join(blobs)} {settings} }}\n'


def inputs(**shapes):
    return "".join(
        f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n' for name, shape in shapes.items()
    )


def prototxt(folder, *parts, name="net.prototxt"):
    (folder / name).write_text(" ".join(parts))
    return folder / name


def caffemodel(folder, weights, definition=""):
    """`weights` has a list of arrays for each layer."""
    net = SCHEMA.from_text("Net", definition, "the definition")
    for name, arrays in weights.items():
        owner = next((x for x in net.layer if x.name == name), None) or net.layer.add(name=name)
        for array in map(np.asarray, arrays):
            owner.blobs.add(data=array.ravel().tolist(), shape={"dim": array.shape})
    (folder / "net.caffemodel").write_bytes(net.SerializeToString())
    return folder / "net.caffemodel"


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def run(net, *arrays, **options):
    with sp.no_grad():
        return net(*map(sp.tensor, arrays), **options)


def opencv(definition, weights, arrays, outputs):
    """`outputs` are the names of layers, or of blobs."""
    cv2 = pytest.importorskip("cv2", reason="OpenCV is the oracle; install the peers extra")
    net = cv2.dnn.readNetFromCaffe(str(definition), *([str(weights)] if weights else []))
    for name, array in arrays.items():
        net.setInput(array, name)
    return [net.forward(name) for name in outputs]
