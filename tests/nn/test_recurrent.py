"""RNN, GRU and LSTM against PyTorch, and against their own runs on single rows."""

import numpy as np
import pytest
from helpers import assert_close, assert_same
from twins import differentiated, twins

import sampan as sp
from sampan import nn
from sampan.core.trees import flatten

INPUTS, WIDTH = 5, 19


def normal(*shape):
    return sp.randn(shape).numpy()


def flat_call(layer, **options):
    """`layer` as a function from (input, *state) to [output, *state]."""

    def call(x, *state):
        output, last = layer(x, (state[0] if len(state) == 1 else state or None), **options)
        return [output, *(last if isinstance(last, tuple) else [last])]

    return call


def first_state(layer, *batch):
    shape = (layer.num_layers * (1 + layer.bidirectional), *batch, WIDTH)
    return [normal(*shape) for _ in range(2 if isinstance(layer, nn.LSTM) else 1)]


@pytest.mark.parametrize(
    ("kind", "options", "shape", "has_state"),
    [
        ("RNN", {}, (6, 3), False),
        ("RNN", {"nonlinearity": "relu", "bias": False, "num_layers": 2}, (6,), True),
        ("GRU", {}, (6, 3), True),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, (3, 6), False),
        ("LSTM", {"num_layers": 2}, (6, 3), False),
        ("LSTM", {"bidirectional": True, "batch_first": True}, (3, 6), True),
        ("LSTM", {"batch_first": True}, (1,), True),
    ],
    ids=str,
)
def test_values_and_gradients_match_pytorch(kind, options, shape, has_state, mode, torch):
    ours, peer = twins(torch, lambda nn: getattr(nn, kind)(INPUTS, WIDTH, **options))
    batch = shape[:-1] if ours.batch_first else shape[1:]
    arrays = [normal(*shape, INPUTS), *(first_state(ours, *batch) if has_state else [])]
    assert_close(
        differentiated(sp, flat_call(ours), arrays, ours.parameters(), mode),
        differentiated(torch, flat_call(peer), arrays, peer.parameters()),
    )


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_lengths_match_pytorchs_packed_sequences(kind, mode, torch):
    ours, peer = twins(torch, lambda nn: getattr(nn, kind)(INPUTS, WIDTH, 2, bidirectional=True))
    lengths, packing = [2, 5, 1], torch.nn.utils.rnn

    def packed(x, state):
        output, last = peer(packing.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return packing.pad_packed_sequence(output, total_length=len(x))[0], last

    arrays = [normal(6, 3, INPUTS), *first_state(ours, 3)]
    assert_close(
        differentiated(sp, flat_call(ours, lengths=lengths), arrays, ours.parameters(), mode),
        differentiated(torch, flat_call(packed), arrays, peer.parameters()),
    )


@pytest.mark.parametrize("lengths", [[2, 5, 4], [3, 0, 1]], ids=["padded", "with an empty row"])
@pytest.mark.sampled(0.5, eager=False)
def test_padding_does_not_leak_between_rows_layers_or_directions(lengths, mode, device):
    layer = nn.LSTM(INPUTS, WIDTH, 2, bidirectional=True)
    arrays = [normal(6, 3, INPUTS), *first_state(layer, 3)]
    for row, length in enumerate(lengths):
        arrays[0][length:, row] = np.nan

    def separately(x, h, c):
        results = [sp.zeros(6, 3, 2 * WIDTH), h.clone(), c.clone()]
        for row, length in enumerate(lengths):
            if length:
                alone = flat_call(layer)(x[:length, row], h[:, row], c[:, row])
                results[0][:length, row], results[1][:, row], results[2][:, row] = alone
        return results

    expected = differentiated(sp, separately, arrays, layer.parameters())
    layer.to(device).zero_grad()
    together = flat_call(layer, lengths=sp.tensor(lengths))
    assert_close(differentiated(sp, together, arrays, layer.parameters(), mode, device), expected)


def test_the_input_has_a_gradient_in_evaluation_and_with_frozen_weights(mode, torch, device):
    ours, peer = twins(torch, lambda nn: nn.LSTM(INPUTS, WIDTH, 2, dropout=0.5).eval(), device)
    ours.requires_grad_(False)
    arrays = [normal(6, 3, INPUTS)]
    assert_close(
        differentiated(sp, flat_call(ours), arrays, mode=mode, device=device),
        differentiated(torch, flat_call(peer), arrays),
    )
    assert all(parameter.grad is None for parameter in ours.parameters())


def test_dropout_falls_between_layers_only(mode):
    layer = mode(nn.GRU(INPUTS, WIDTH, 2, dropout=1.0))
    (output, state), (other_output, other_state) = (layer(sp.randn(6, 3, INPUTS)) for _ in "ab")
    assert_same(output, other_output)
    assert output.all()
    assert (state[0] != other_state[0]).all()


def test_windows_with_a_carried_state_equal_one_long_run(mode):
    layer, x = nn.LSTM(INPUTS, WIDTH), sp.randn(6, 3, INPUTS)
    window = mode(layer)
    first, state = window(x[:3])
    second, state = window(x[3:], state)
    assert_close([sp.cat([first, second]), state], flatten(layer(x))[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([sp.ones(6, 3, 4)], ValueError, r"LSTM: input \(6, 3, 4\) .* \(time, batch, 5\)"),
        ([sp.ones(6, 3, 5), sp.ones(1, 3, 2)], TypeError, r"a pair \(h, c\)"),
        ([sp.ones(6, 3, 5), [sp.ones(1, 4, 2)] * 2], ValueError, r"\(1, 4, 2\), not \(1, 3, 2\)"),
        ([sp.ones(6, 3, 5), None, sp.tensor([1, 7, 2])], IndexError, "length 7 is out of range"),
    ],
)
def test_mistakes_are_named(arguments, error, message, mode):
    with pytest.raises(error, match=message):
        mode(nn.LSTM(5, 2))(*arguments)
