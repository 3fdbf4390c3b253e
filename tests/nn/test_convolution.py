"""Convolution, pooling and the normalisations of images, against PyTorch."""

import random

import numpy as np
import pytest
from helpers import assert_close, examples

import sampan as sp
from sampan import nn
from sampan.nn import functional as F


def agree(torch, mode, device, cases, dtype=np.float64):
    """Each `(function name, shapes, options)` gives PyTorch's result and gradients."""
    rng = np.random.default_rng(0)
    inputs, seeds, expected = [], [], []
    for name, shapes, options in cases:
        arrays = [np.round(rng.standard_normal(shape), 1).astype(dtype) for shape in shapes]  # ties
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        result = getattr(torch.nn.functional, name)(*leaves, **options)
        seed = rng.standard_normal(result.shape).astype(dtype)
        expected.append([result, *torch.autograd.grad(result, leaves, torch.tensor(seed))])
        inputs.append([sp.tensor(array, device=device, requires_grad=True) for array in arrays])
        seeds.append(sp.tensor(seed))

    def run(inputs, seeds):
        for (name, _, options), leaves, seed in zip(cases, inputs, seeds, strict=True):
            result = getattr(F, name)(*leaves, **options)
            yield [result, *sp.autograd.grad(result, leaves, seed)]

    actual = mode(lambda *arguments: list(run(*arguments)))(inputs, seeds)
    for case, got, wanted in zip(cases, actual, expected, strict=True):
        try:
            assert_close(got, wanted)
        except AssertionError as error:
            error.add_note(str(case))
            raise


def random_convolution(seed):
    choose = random.Random(seed).choice
    axes, groups, is_transposed = choose([1, 2, 2]), choose([1, 1, 2, 3]), choose([False, True])
    inputs, outputs = choose([1, 3, 8, 16, 21]), choose([1, 5, 8, 16, 35])
    kernel = [choose([1, 2, 3, 5]) for _ in range(axes)]
    options = {"groups": groups}
    for name, values in {
        "stride": [1, 1, 2, 3],
        "padding": [0, 1, 2],
        "dilation": [1, 1, 2],
    }.items():
        options[name] = tuple(choose(values) for _ in range(axes))
    x = (choose([1, 3]), inputs * groups, *(choose([9, 10, 14]) for _ in range(axes)))
    if is_transposed:
        options["output_padding"] = tuple(choose(range(n)) for n in options["stride"])
        return f"conv_transpose{axes}d", [x, (inputs * groups, outputs, *kernel)], options
    return f"conv{axes}d", [x, (outputs * groups, inputs, *kernel)], options


@pytest.mark.parametrize("seed", range(examples(8)))
@pytest.mark.sampled(0.1)
def test_random_convolutions(torch, mode, seed, device):
    agree(torch, mode, device, [random_convolution(seed)], np.float32 if seed % 2 else np.float64)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_at_the_edges_of_their_blocking(torch, mode):
    cases = [
        ("conv2d", [(2, 700, 3, 2), (150, 700, 2, 1)], {}),  # taps cut in two, and several blocks
        ("conv2d", [(2, 2, 24, 20), (3, 2, 9, 9), (3,)], {"padding": 4}),  # many taps and pixels
        ("conv2d", [(4, 6, 5), (4, 1, 2, 4)], {"padding": "same", "groups": 4}),  # no batch axis
        ("conv2d", [(0, 3, 4, 4), (2, 3, 1, 1)], {"stride": 3, "padding": "valid"}),
    ]
    agree(torch, mode, "cpu", cases, np.float32)


def test_pooling(torch, mode):
    image, signal = [(2, 70, 7, 8)], [(3, 2, 11)]
    cases = [
        ("max_pool2d", image, {"kernel_size": 2}),
        ("max_pool2d", image, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("max_pool2d", image, {"kernel_size": (2, 3), "stride": 1, "padding": 1, "dilation": 2}),
        ("max_pool1d", signal, {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool2d", image, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool1d", signal, {"kernel_size": 4, "padding": 2, "count_include_pad": False}),
        ("adaptive_avg_pool2d", image, {"output_size": (3, None)}),
        ("adaptive_avg_pool2d", image, {"output_size": 1}),
        ("adaptive_avg_pool1d", signal, {"output_size": 15}),
        ("adaptive_max_pool2d", image, {"output_size": (10, 3)}),
        ("adaptive_max_pool1d", signal, {"output_size": 1}),
        ("local_response_norm", image, {"size": 4, "alpha": 0.3}),
    ]
    agree(torch, mode, "cpu", cases, np.float32)


def test_max_pooling_passes_on_nan_and_minus_infinity(mode):
    x = sp.tensor([[[-np.inf, -np.inf, 1, np.nan, np.inf, 2]]])
    result = mode(lambda x: F.max_pool1d(x, 2))(x)
    np.testing.assert_array_equal(result.numpy(), [[[-np.inf, np.nan, np.inf]]])


def network(library):
    return library.Sequential(
        library.Conv2d(3, 16, 3, padding=1, bias=False),
        library.BatchNorm2d(16),
        library.ReLU(),
        library.MaxPool2d(2),
        library.ConvTranspose2d(16, 5, 2, stride=2, bias=False),
        library.BatchNorm2d(5, momentum=None),
        library.AdaptiveAvgPool2d(2),
    )


def test_a_network_trains_and_evaluates_at_changing_sizes(torch, mode):
    theirs, ours = network(torch.nn), network(nn)
    ours.load_state_dict({name: sp.tensor(x.numpy()) for name, x in theirs.state_dict().items()})

    def stepper(model, optimizer):
        def step(x):
            optimizer.zero_grad()
            output = model(x)
            output.sin().mean().backward()
            optimizer.step()
            return output

        return step

    their_step = stepper(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))
    our_step = mode(stepper(ours, sp.optim.SGD(ours.parameters(), lr=0.1)))
    rng = np.random.default_rng(0)
    for batch, size in [(4, 8), (3, 11), (5, 6), (2, 15)]:
        x = rng.standard_normal((batch, 3, size, size), np.float32)
        assert_close(our_step(sp.tensor(x)), their_step(torch.tensor(x)), scale=1)
    assert getattr(our_step, "traces", 2) == 2
    assert_close(ours.state_dict(), theirs.state_dict(), scale=1)
    assert_close(mode(ours.eval())(sp.tensor(x)), theirs.eval()(torch.tensor(x)), scale=1)


@pytest.mark.sampled(1, eager=False)
def test_batch_norm_refuses_one_value_a_channel_and_keeps_its_statistics(mode, device):
    layer = nn.BatchNorm1d(3).to(device)
    forward = mode(layer)
    *full, last = sp.randn(9, 3).to(device).split(4)
    for batch in full:
        forward(batch)
    before = {name: x.clone() for name, x in layer.state_dict().items()}
    with pytest.raises(ValueError, match=r"\(1, 3\) has 1 value a channel"):
        forward(last)
    assert all(sp.equal(x, before[name]) for name, x in layer.state_dict().items())
    assert before["running_var"].isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv2d(4, 8, 3)(x), r"\(2, 3, 5, 5\) has 3 channels, .* \(8, 4, 3, 3\)"),
        (lambda x: nn.Conv2d(3, 8, 7)(x), "too small for a window that spans 7"),
        (lambda x: nn.Conv2d(3, 8, 3, stride=2, padding="same"), "stride of 1"),
        (lambda x: nn.Conv2d(3, 8, 3, groups=2), "multiples of groups 2"),
        (lambda x: nn.Conv1d(3, 8, 3)(x), r"must be \(batch, channels, length\)"),
        (lambda x: nn.MaxPool2d(2, padding=2)(x), "over half the kernel"),
        (lambda x: nn.AvgPool2d((2, 2, 2))(x), "kernel_size must be one integer or 2"),
        (lambda x: nn.BatchNorm2d(4)(x), r"channels in dimension 1, .* of shape \(4,\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(sp.zeros(2, 3, 5, 5))
