"""Attention and the Transformer against PyTorch or the defining formula."""

import numpy as np
import pytest
from helpers import assert_close
from twins import differentiated, twins

import sampan as sp
from sampan import nn
from sampan.nn import functional as F

PADDING = np.arange(5) >= np.array([[5], [2], [4]])
LATER = np.triu(np.ones((5, 5), bool), 1)


def normal(*shape):
    return sp.randn(shape).numpy()


@pytest.mark.parametrize("additive", [False, True])
def test_dot_products_match_pytorch_and_a_blind_query_gets_zeros(additive, mode, torch):
    def attend(library):
        function = library.nn.functional.scaled_dot_product_attention
        return lambda q, k, v, mask: [
            function(q, k, v, mask),
            function(q, k, v, is_causal=True, scale=0.3),
        ]

    mask = np.arange(5) < np.array([[5], [0], [2], [1]])
    mask = np.where(mask, normal(4, 5), -np.inf) if additive else mask
    arrays = [normal(3, 4, 8), normal(3, 5, 8), normal(3, 5, 6), mask]
    outcome = differentiated(sp, attend(sp), arrays, mode=mode)
    assert not outcome[0][:, 1].any()
    assert all(array is None or np.isfinite(array).all() for array in outcome)
    assert_close(outcome, differentiated(torch, attend(torch), arrays))


@pytest.mark.parametrize(
    ("options", "shapes", "masks"),
    [
        ({}, [(4, 3, 8), (5, 3, 8), (5, 3, 8)], [PADDING, LATER[:4]]),
        (
            {"kdim": 6, "vdim": 7, "bias": False, "batch_first": True},
            [(3, 4, 8), (3, 5, 6), (3, 5, 7)],
            [np.float32(PADDING) * -3, np.sin(np.arange(120, dtype=np.float32)).reshape(6, 4, 5)],
        ),
        ({}, [(4, 8), (5, 8), (5, 8)], [PADDING[1], np.stack([LATER[:4], LATER[1:]])]),
    ],
    ids=["packed", "separate", "unbatched"],
)
def test_heads_match_pytorch(options, shapes, masks, mode, torch):
    ours, peer = twins(torch, lambda nn: nn.MultiheadAttention(8, 2, **options))

    def attend(layer):
        return lambda q, k, v, padding, pairs: list(
            layer(q, k, v, padding, True, pairs, q.ndim > 2)
        )

    arrays = [*(normal(*shape) for shape in shapes), *masks]
    assert_close(
        differentiated(sp, attend(ours), arrays, ours.parameters(), mode),
        differentiated(torch, attend(peer), arrays, peer.parameters()),
    )


@pytest.mark.sampled(1, eager=False)
def test_a_row_of_padding_has_zero_weights_and_finite_gradients(mode, device):
    layer, padding = nn.MultiheadAttention(8, 2).to(device), sp.tensor(PADDING)
    padding[1] = True
    outcome = differentiated(
        sp,
        lambda x: list(layer(x, x, x, padding)),
        [normal(5, 3, 8)],
        layer.parameters(),
        mode,
        device,
    )
    assert_close(outcome[1].sum(-1), np.float32([[1] * 5, [0] * 5, [1] * 5]))
    assert all(np.isfinite(array).all() for array in outcome)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu", "batch_first": True, "norm_first": True}], ids=str
)
def test_a_causal_encoder_matches_pytorch(options, mode, torch):
    def make(nn):
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, **options)
        return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))

    ours, peer = twins(torch, make)
    arrays = [normal(3, 5, 8) if options else normal(5, 3, 8), PADDING]
    later = torch.tensor(LATER)
    assert_close(
        differentiated(sp, lambda x, m: ours(x, None, m, True), arrays, ours.parameters(), mode),
        differentiated(torch, lambda x, m: peer(x, later, m), arrays, peer.parameters()),
    )


def test_additive_attention_follows_its_formula_in_a_cell_and_over_all_steps(mode):
    layer, lengths = nn.AdditiveAttention(6, 8, 7), [5, 0, 2]
    arrays = [normal(4, 3, 6), normal(5, 3, 8)]
    for row, length in enumerate(lengths):
        arrays[1][length:, row] = np.nan

    def formula(queries, keys):
        contexts = sp.zeros(4, 3, 8)
        for row in (0, 2):
            real = keys[: lengths[row], row]
            hidden = layer.query_proj(queries[:, row, None]) + layer.key_proj(real)
            contexts[:, row] = (hidden.tanh() @ layer.score_weight).softmax(1) @ real
        return [contexts, contexts]

    def both_ways(queries, keys):
        def attend(query):
            return layer(query, keys, keys, lengths)[0]

        return [attend(queries), sp.scan(lambda _, query: (None, attend(query)), None, queries)[1]]

    expected = differentiated(sp, formula, arrays, layer.parameters())
    layer.zero_grad()
    assert_close(differentiated(sp, both_ways, arrays, layer.parameters(), mode), expected)


def test_new_batches_and_lengths_share_one_trace():
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0)
    additive, crf = nn.AdditiveAttention(8, 8, 4), nn.CRF(8)

    def model(x, lengths):
        real = sp.arange(x.shape[0])[:, None] < lengths
        hidden = block(x, None, ~real.T, is_causal=True)
        query = F.sequence_pool(hidden, lengths) + F.sequence_pool(F.pad(x, (0, 0, 0, 0, 1, 1)))
        tags = crf.decode(hidden, real)
        loss = F.mse_loss(additive(query, x, x, lengths)[0], query) - crf(hidden, tags, real).mean()
        return tags, loss, sp.autograd.grad(loss, x)

    compiled = sp.compile(model)
    for time, batch in [(5, 3), (6, 4), (9, 2), (3, 7)]:
        inputs = sp.randn(time, batch, 8, requires_grad=True), sp.randint(time + 1, (batch,))
        assert_close(compiled(*inputs), model(*inputs))
    assert compiled.traces == 2


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda f, x: f(x, x[:, :2], x), ValueError, r"\(keys, batch, 8\)"),
        (lambda f, x: f(x, x, x, sp.zeros(5, 3)), ValueError, r"\(5, 3\) .* \(3, 5\)"),
        (lambda f, x: f(x, x, x, sp.zeros(3, 5).long()), TypeError, "not int64"),
        (lambda f, x: f(x, x, x, attn_mask=sp.zeros(3, 5, 5)), ValueError, r"\(6, 5, 5\)"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(nn.MultiheadAttention(8, 2), sp.ones(5, 3, 8))
