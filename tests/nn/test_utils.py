"""Gradient clipping against PyTorch, and the outputs of inner layers."""

import math
import threading

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn
from sampan.nn.utils import layer_outputs


@pytest.mark.parametrize(
    "clip",
    [
        lambda utils, params: utils.clip_grad_norm_(params, 1.5),
        lambda utils, params: utils.clip_grad_norm_(iter(params), 1000.0),
        lambda utils, params: utils.clip_grad_norm_(params, 1.5, norm_type=1),
        lambda utils, params: utils.clip_grad_norm_(params[0], 1.5, norm_type=math.inf),
        lambda utils, params: utils.clip_grad_norm_(params[2], 1.5),
        lambda utils, params: utils.clip_grad_norm_(params[3], 1.5),
        lambda utils, params: utils.clip_grad_value_(params, 0.5),
    ],
    ids=["norm", "small enough", "order 1", "order infinity", "zero", "no gradient", "value"],
)
@pytest.mark.sampled(0.1)
def test_matches_pytorch(clip, mode, torch, device):
    grads = [sp.randn(5, 19).numpy(), sp.randn(()).numpy(), np.zeros(3, np.float32)]

    def run(library, mode, device):
        params = [
            library.zeros(grad.shape, device=device, requires_grad=True)
            for grad in [*grads, grads[0]]
        ]
        for param, grad in zip(params, grads, strict=False):
            param.grad = library.tensor(grad, device=device)
        return mode(lambda: clip(library.nn.utils, params))(), [param.grad for param in params]

    assert_close(run(sp, mode, device), run(torch, lambda function: function, "cpu"))


class Network(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.repeats = nn.ModuleList([nn.Linear(3, 3)])

    def forward(self, x, times=1):
        x = self.body(x)
        for _ in range(times):
            x = self.repeats[0](x)
        return x


@pytest.mark.on_numpy
def test_inner_outputs_come_in_the_order_asked(mode):
    network = Network()
    extract = mode(lambda x: layer_outputs(network, ["", "body.0", "body"], x))
    for x in sp.randn(2, 4, 3):
        outputs = extract(x)
        assert list(outputs) == ["", "body.0", "body"]
        assert_close(list(outputs.values()), [network(x), network.body[0](x), network.body(x)])


@pytest.mark.on_numpy
def test_gradients_flow_through_them(mode):
    network, x = Network(), sp.randn(4, 3)
    mode(lambda: layer_outputs(network, "body.0", x)["body.0"].sum().backward())()
    assert_close(network.body[0].weight.grad, x.sum(0).expand(3, 3))
    assert network.repeats[0].weight.grad is None


@pytest.mark.on_numpy
def test_a_layer_that_runs_twice_gives_its_last_output():
    network, x = Network(), sp.randn(4, 3)
    assert_same(layer_outputs(network, "repeats.0", x, times=2)["repeats.0"], network(x, 2))


@pytest.mark.on_numpy
def test_a_tuple_is_kept_whole():
    network, x = nn.Sequential(nn.LSTM(3, 2)), sp.randn(4, 1, 3)
    assert_same(layer_outputs(network, "0", x)["0"], network(x))


@pytest.mark.on_numpy
def test_a_later_write_does_not_reach_an_output(mode):
    network, x = Network(), sp.randn(4, 3)
    network.forward = lambda x: network.body(x).zero_()
    with sp.no_grad():
        assert_close(mode(lambda: layer_outputs(network, "body", x)["body"])(), network.body(x))


@pytest.mark.on_numpy
def test_calls_from_another_thread_are_not_seen():
    network, x = Network(), sp.randn(4, 3)

    def forward(x):
        output = network.body(x)
        other = threading.Thread(target=network.body, args=[x + 1])
        other.start()
        other.join()
        return output

    network.forward = forward
    assert_same(layer_outputs(network, "body", x)["body"], network.body(x))


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("bdy.0", AttributeError, "Network has no layer 'bdy.0'; the nearest names are body.0"),
        ("fc", AttributeError, "no layer 'fc'; at the top it has body, repeats"),
        ("repeats", ValueError, "never called 'repeats', a ModuleList"),
    ],
)
@pytest.mark.on_numpy
def test_a_name_without_an_output_is_explained(name, error, message):
    with pytest.raises(error, match=message):
        layer_outputs(Network(), name, sp.randn(4, 3))
