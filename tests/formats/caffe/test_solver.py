"""Solver files, and the optimizers and schedules that are made from them."""

import math

import numpy as np
import pytest
from caffe_files import caffemodel, inputs, layer, prototxt
from helpers import assert_close

import sampan as sp
from sampan import nn
from sampan.formats import caffe

NET = inputs(data=(1, 2)) + layer("Bias", 'include { phase: TRAIN stage: "a" }')


def read(folder, text="", policy="fixed"):
    usual = f'base_lr: 0.1 max_iter: 10 lr_policy: "{policy}" '
    return caffe.read_solver(prototxt(folder, usual, text, name="solver.prototxt"))


def test_settings(tmp_path):
    solver = read(tmp_path, "solver_type: RMSPROP clip_gradients: 5 iter_size: 2 random_seed: 0")
    assert (solver.type, solver.base_lr, solver.rms_decay) == ("RMSProp", 0.1, 0.99)
    assert (solver.clip_gradients, solver.iter_size, solver.random_seed) == (5, 2, 0)
    assert (read(tmp_path).clip_gradients, read(tmp_path).random_seed) == (None, None)


@pytest.mark.parametrize(
    ("policy", "text", "factors"),
    [
        ("fixed", "", [1, 1, 1, 1]),
        ("step", "gamma: 0.5 stepsize: 2", [1, 1, 0.5, 0.5, 0.25]),
        ("multistep", "gamma: 0.5 stepvalue: 1 stepvalue: 3", [1, 0.5, 0.5, 0.25, 0.25]),
        ("exp", "gamma: 0.5", [1, 0.5, 0.25]),
        ("inv", "gamma: 3 power: 0.5", [1, 0.5, 7**-0.5]),
        ("poly", "power: 2", [(1 - n / 10) ** 2 for n in range(11)] + [0]),
        ("sigmoid", "gamma: -1 stepsize: 1", [1 / (1 + math.exp(n - 1)) for n in range(4)]),
    ],
)
def test_policies(tmp_path, policy, text, factors):
    solver = read(tmp_path, text, policy)
    optimizer = solver.optimizer(nn.Linear(1, 1), {"bias": caffe.Multipliers(2, 0)})
    scheduler = solver.scheduler(optimizer)
    for factor in factors:
        assert scheduler.get_last_lr() == pytest.approx([0.1 * factor, 0.2 * factor])
        scheduler.step()


def caffe_update(kind, grad, rate, history, step):
    """What Caffe subtracts, with momentum 0.8, momentum2 0.9, rms_decay 0.7 and delta 1e-6."""
    first, second = history
    if kind in ("SGD", "Nesterov"):
        history[0] = 0.8 * first + rate * grad
        return history[0] if kind == "SGD" else 1.8 * history[0] - 0.8 * first
    if kind in ("AdaGrad", "RMSProp"):
        history[0] = first + grad**2 if kind == "AdaGrad" else 0.7 * first + 0.3 * grad**2
        return rate * grad / (np.sqrt(history[0]) + 1e-6)
    if kind == "AdaDelta":
        history[0] = 0.8 * first + 0.2 * grad**2
        change = grad * np.sqrt((second + 1e-6) / (history[0] + 1e-6))
        history[1] = 0.8 * second + 0.2 * change**2
        return rate * change
    history[:] = 0.8 * first + 0.2 * grad, 0.9 * second + 0.1 * grad**2
    correction = math.sqrt(1 - 0.9**step) / (1 - 0.8**step)
    return rate * correction * history[0] / (np.sqrt(history[1]) + 1e-6)


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_updates_are_those_of_caffe(tmp_path, kind):
    momentum = 0 if kind in ("AdaGrad", "RMSProp") else 0.8
    settings = f"momentum: {momentum} momentum2: 0.9 rms_decay: 0.7 delta: 1e-6 weight_decay: 0.1"
    net = nn.Affine([3], bias=False)
    solver = read(tmp_path, f'type: "{kind}" {settings}')
    optimizer = solver.optimizer(net, {"weight": caffe.Multipliers(2, 3)})
    expected, history = np.ones(3, np.float32), [0, 0]
    for step, grad in enumerate(np.float32([[1, -2, 3], [2, 1, -1], [-3, 1, 2]]), 1):
        net.weight.grad = sp.tensor(grad)
        optimizer.step()
        expected = expected - caffe_update(kind, grad + 0.3 * expected, 0.2, history, step)
    assert_close(net.weight, expected)


@pytest.mark.parametrize(
    "reference", ["net.prototxt", "models/mine/net.prototxt", "/a/net.prototxt"]
)
def test_the_net_is_found_in_the_folder(tmp_path, reference):
    prototxt(tmp_path, NET)
    caffemodel(tmp_path, {"y": [[1, 2]]})
    text = f'net: "{reference}" weights: "net.caffemodel" train_state {{ stage: "a" }}'
    assert read(tmp_path, text).read_model().net["y"].bias.tolist() == [1, 2]


def test_the_net_is_not_followed_out_of_the_folder(tmp_path):
    outside = prototxt(tmp_path, NET)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link.prototxt").symlink_to(outside)
    for reference in ("../net.prototxt", outside.as_posix(), "link.prototxt"):
        with pytest.raises(ValueError, match="not inside its folder"):
            read(folder, f'net: "{reference}"').read_model()


@pytest.mark.parametrize(
    ("text", "policy", "message"),
    [
        ("momentun: 0.9", "fixed", 'line 1: .* no field named "momentun"'),
        ("net_param { }", "fixed", '"net_param". It is misspelt, or is not supported'),
        ('type: "adam"', "fixed", "did you mean 'Adam'"),
        ("", "steps", "did you mean 'step'"),
        ("gamma: 0.1", "step", "needs stepsize"),
        ("gamma: 0.1 stepsize: 0", "step", "stepsize must be positive"),
        ("gamma: 0.1 stepvalue: [5, 2]", "multistep", "rising order"),
        ("momentum: 1.5", "fixed", "momentum must be from 0"),
        ("weight_decay: nan", "fixed", "must be finite"),
        ('type: "AdaGrad" momentum: 0.9', "fixed", "0 for AdaGrad"),
        ('regularization_type: "L1"', "fixed", "regularization_type must be L2"),
        ('net: "a" train_net: "b"', "fixed", "not both"),
    ],
)
def test_refusals(tmp_path, text, policy, message):
    with pytest.raises(ValueError, match=f"solver.prototxt.*{message}"):
        read(tmp_path, text, policy)
