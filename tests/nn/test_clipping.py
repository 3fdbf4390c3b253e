"""Gradient clipping against PyTorch."""

import math

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp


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
