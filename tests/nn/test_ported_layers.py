"""Layers and options that ported programs bring along, against PyTorch's."""

import copy

import numpy as np
import pytest
from helpers import assert_close, assert_same
from twins import differentiated, twins

import sampan as sp
from sampan import nn

IMAGES, SEQUENCES = [(2, 4, 3, 3)], [(3, 2, 4), (5, 2, 4)]
LAYERS = {
    "GroupNorm": (lambda nn: nn.GroupNorm(2, 4), IMAGES),
    "InstanceNorm2d": (lambda nn: nn.InstanceNorm2d(4, affine=True), IMAGES),
    "RMSNorm": (lambda nn: nn.RMSNorm(3), IMAGES),
    "Upsample": (lambda nn: nn.Upsample(scale_factor=2), IMAGES),
    "bilinear": (lambda nn: nn.Upsample((4, 5), mode="bilinear", align_corners=True), IMAGES),
    "SmoothL1Loss": (lambda nn: nn.SmoothL1Loss(beta=0.7), IMAGES * 2),
    "KLDivLoss": (lambda nn: nn.KLDivLoss(reduction="batchmean", log_target=True), IMAGES * 2),
    "decoder": (
        lambda nn: nn.TransformerDecoderLayer(4, 2, 6, dropout=0, norm_first=True),
        SEQUENCES,
    ),
}


def random(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.on_numpy
def test_layers(name, mode, torch):
    make, shapes = LAYERS[name]
    ours, peer = (layer.double() for layer in twins(torch, make))
    expected = differentiated(torch, peer, random(shapes), peer.parameters())
    assert_close(differentiated(sp, ours, random(shapes), ours.parameters(), mode), expected)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.on_numpy
def test_a_transformer_with_masks(mode, torch):
    def run(t, model, *rest):
        def masked(target, source):
            padding = t.arange(5) >= t.tensor([[5], [2]])
            mask = t.nn.Transformer.generate_square_subsequent_mask(3, dtype=t.float64)
            paddings = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
            return model(source, target, tgt_mask=mask, **paddings)

        return differentiated(t, masked, random(SEQUENCES), model.double().parameters(), *rest)

    ours, peer = twins(torch, lambda nn: nn.Transformer(4, 2, 1, 2, 6, dropout=0))
    assert_close(run(sp, ours, mode), run(torch, peer))


@pytest.mark.on_numpy
def test_functions(mode, torch):
    def functions(t):
        F = t.nn.functional
        return lambda x, y: [
            F.logsigmoid(x * 300),
            F.cosine_similarity(x[:, None], y, dim=-1),
            F.smooth_l1_loss(x, y, beta=0, reduction="none"),
            F.kl_div(x.log_softmax(1), y.softmax(1), reduction="sum"),
            F.kl_div(x, t.eye(3, 4).double(), reduction="none"),
        ]

    arrays = random([(3, 4)] * 2)
    expected = differentiated(torch, functions(torch), arrays)
    assert_close(differentiated(sp, functions(sp), arrays, mode=mode), expected)


@pytest.mark.parametrize(
    "name",
    ["ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "SiLU", "Hardtanh", "Dropout", "Dropout2d"],
)
@pytest.mark.on_numpy
def test_inplace_overwrites_the_input_and_keeps_the_gradient(name, mode):
    def overwriting(x):
        hidden = x * 3
        assert getattr(nn, name)(inplace=True)(hidden) is hidden
        return hidden

    results = []
    for function in (overwriting, lambda x: getattr(nn, name)()(x * 3)):
        sp.manual_seed(0)
        results.append(differentiated(sp, function, random(IMAGES), mode=mode))
    assert_close(*results)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *[(name, [4]) for name in ("LayerNorm", "RMSNorm", "BatchNorm2d", "PReLU", "CRF")],
        *[(name, [4, 2]) for name in ("Linear", "Embedding", "EmbeddingBag", "RNN", "LSTM")],
        *[(name, [4, 2]) for name in ("RNNCell", "MultiheadAttention", "TransformerEncoderLayer")],
        *[(name, [2, 2, 1]) for name in ("Conv1d", "ConvTranspose2d", "GroupNorm")],
    ],
)
def test_constructors_take_a_device_and_a_dtype(name, sizes):
    device = sp.devices()[-1]
    layer = getattr(nn, name)(*sizes, device=device, dtype=sp.float32)
    assert {x.device for x in layer.state_dict().values()} == {device}
    assert {x.dtype for x in getattr(nn, name)(*sizes, dtype=sp.double).parameters()} == {sp.double}
    with pytest.raises(TypeError, match=f"{name}.* unexpected keyword argument 'devise'"):
        getattr(nn, name)(*sizes, devise="cpu")


def test_registering_members(torch):
    def names(t):
        model = t.nn.Module()
        model.register_parameter("absent", None)
        model.register_parameter("scale", t.nn.Parameter(t.ones(1)))
        model.register_buffer("kept", t.ones(1), persistent=False)
        model.register_buffer("kept", t.ones(1))
        model.add_module("inner", t.nn.Linear(1, 1))
        model.inner.register_buffer("mask", t.ones(1), persistent=False)
        model.load_state_dict(model.double().state_dict())
        assert model.inner.mask.dtype is t.double
        walks = model.state_dict(), model.named_buffers(), model.named_parameters(recurse=False)
        return [list(dict(walk)) for walk in walks]

    assert names(sp) == names(torch)
    with pytest.raises(TypeError, match="must be a Parameter or None"):
        nn.Module().register_parameter("scale", sp.ones(1))


def test_a_module_can_zero_its_gradients_in_place():
    model = nn.Linear(2, 1)
    model(sp.ones(2)).backward()
    model.zero_grad(set_to_none=False)
    assert_same(model.bias.grad, sp.zeros(1))


@pytest.mark.filterwarnings("ignore:mean is more than 2 std")
@pytest.mark.parametrize("settings", [(0, 0.02, -2, 2), (1, 2, 0, 2), (0, 1, 3, 4)])
def test_truncated_normal_draws(settings, torch):
    ours = nn.init.trunc_normal_(nn.Parameter(sp.empty(100, 100)), *settings)
    torch.manual_seed(0)
    peer = torch.nn.init.trunc_normal_(torch.empty(100, 100), *settings)
    assert settings[2] <= ours.min() < ours.max() <= settings[3]
    assert_close([ours.mean(), ours.std()], [peer.mean(), peer.std()], 0.03, peer.std().item())


@pytest.mark.on_numpy
def test_a_gradient_penalty(mode, torch):
    def run(t, critic, *rest):
        def penalty(x):
            scores = critic(x)
            [slopes] = t.autograd.grad(scores, x, t.ones_like(scores), True, True, only_inputs=True)
            return (slopes.flatten(1).norm(2, dim=1) - 1) ** 2

        return differentiated(t, penalty, random(IMAGES), [critic.double()[0].weight], *rest)

    ours, peer = twins(
        torch,
        lambda nn: nn.Sequential(
            nn.Conv2d(4, 2, 2), nn.InstanceNorm2d(2), nn.LeakyReLU(0.2, True), nn.Conv2d(2, 1, 2)
        ),
    )
    assert_close(run(sp, ours, mode), run(torch, peer))


def test_a_described_network_cannot_overwrite_what_other_layers_read():
    layers = [{"name": "y", "type": "ReLU", "inplace": True}]
    with pytest.raises(ValueError, match="no setting 'inplace'"):
        sp.FeedForwardNet([{"name": "x", "shape": [2]}], layers)


@pytest.mark.on_numpy
def test_spectral_norm(mode, torch):
    def make(nn):
        layers = nn.Conv2d(4, 3, 2), nn.ConvTranspose2d(3, 4, 2), nn.Linear(3, 3)
        return nn.Sequential(*map(nn.utils.spectral_norm, layers))

    def run(library, model, *rest):
        found = differentiated(
            library, lambda x: model(model(x)), random(IMAGES), model.parameters(), *rest
        )
        return found, dict(model.state_dict())

    ours, peer = (model.double() for model in twins(torch, make))
    ours = copy.deepcopy(ours)
    for is_training in (True, False):
        assert_close(run(sp, ours.train(is_training), mode), run(torch, peer.train(is_training)))
    with pytest.raises(ValueError, match="Linear has no parameter 'weight'"):
        nn.utils.spectral_norm(ours[2])
