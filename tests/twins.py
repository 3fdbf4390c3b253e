"""Running a module beside its PyTorch twin."""

import numpy as np
from helpers import arrays_in

import sampan as sp


def twins(torch, make, device="cpu"):
    """`make(nn)` in Sampan and in PyTorch, with the same weights, none of them zero or one."""
    ours, peer = make(sp.nn), make(torch.nn)
    for parameter in ours.parameters():
        parameter.data.add_(sp.randn_like(parameter) * 0.1)
    peer.load_state_dict({name: torch.tensor(x.numpy()) for name, x in ours.state_dict().items()})
    return ours.to(device), peer


def differentiated(
    library, function, arrays, parameters=(), mode=lambda function: function, device="cpu"
):
    """The results of `function`, and the gradients of its float inputs and of `parameters`."""

    @mode
    def run(*inputs):
        results = function(*inputs)
        outputs = results if isinstance(results, list) else [results]
        rng = np.random.default_rng(0)
        sum((y * library.tensor(rng.uniform(-1, 1, y.shape))).sum() for y in outputs).backward()
        return outputs

    inputs = [library.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]
    return arrays_in([run(*inputs), [x.grad for x in [*inputs, *parameters]]])
