"""Sequence pooling and the CRF against brute force; single cells; recurrent dropout."""

import itertools

import numpy as np
import pytest
from helpers import assert_close, assert_same
from twins import differentiated, twins

import sampan as sp
from sampan import nn

POOLS = {
    "max": lambda x: x.amax(0),
    "mean": lambda x: x.mean(0),
    "sum": lambda x: x.sum(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


@pytest.mark.parametrize("batch_first", [False, True])
def test_nested_pooling_sees_only_real_steps(batch_first, mode):
    words, sentences = np.array([[4, 0, 1], [2, 3, 0], [0, 0, 0]]), [3, 2, 0]
    documents = sp.randn(3, 3, 4, 5).numpy()
    documents[np.arange(4) >= words[..., None]] = np.nan

    def by_rows(pool, x, lengths):
        rows = zip(x, lengths, strict=True)
        return sp.stack([pool(row[:n]) if n else sp.zeros(5) for row, n in rows])

    def brute_force(x):
        return [
            by_rows(pool, [by_rows(pool, *pair) for pair in zip(x, words, strict=True)], sentences)
            for pool in POOLS.values()
        ]

    def pooled(x):
        x, lengths = (x, words) if batch_first else (x.transpose(0, 2), words.T)
        layers = [nn.SequencePool(kind, batch_first) for kind in POOLS]
        return [layer(layer(x, lengths.tolist()), sentences) for layer in layers]

    assert_close(
        differentiated(sp, pooled, [documents], mode=mode),
        differentiated(sp, brute_force, [documents]),
    )


def path_score(crf, emissions, path):
    moves = sum(crf.transitions[pair] for pair in itertools.pairwise(path))
    emitted = sum(emissions[step] for step in enumerate(path))
    return crf.start_transitions[path[0]] + moves + emitted + crf.end_transitions[path[-1]]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.sampled(0.5, eager=False)
def test_a_crf_matches_brute_force_across_holes(batch_first, mode, device):
    crf = nn.CRF(3, batch_first)
    for parameter in crf.parameters():
        nn.init.normal_(parameter)
    mask = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
    emissions = np.where(mask[..., None], sp.randn(5, 4, 3).numpy(), np.nan)
    tags = np.where(mask, sp.randint(3, (5, 4)).numpy(), -7)

    def brute_force(x):
        likelihoods, best = sp.zeros(5), np.full((5, 4), -100)
        for row in range(4):
            real = x[row][mask[row]]
            paths = list(itertools.product(range(3), repeat=len(real)))
            scores = sp.stack([path_score(crf, real, path) for path in paths])
            likelihoods[row] = scores.log_softmax(0)[paths.index(tuple(tags[row, mask[row]]))]
            best[row, mask[row]] = paths[scores.argmax().item()]
        return [likelihoods, sp.tensor(best)]

    def ordered(x):
        return x if batch_first else x.transpose(0, 1)

    def swept(x):
        x, gold, real = map(ordered, (x, sp.tensor(tags), sp.tensor(mask)))
        return [crf(x, gold, real), ordered(crf.decode(x, real))]

    expected = differentiated(sp, brute_force, [emissions], crf.parameters())
    crf.to(device).zero_grad()
    assert_close(differentiated(sp, swept, [emissions], crf.parameters(), mode, device), expected)


def test_a_tag_that_no_path_reaches_is_never_chosen_and_spoils_no_gradient(mode):
    crf, emissions, tags = nn.CRF(2), sp.tensor([0.0, 9]).repeat(4, 3, 1), sp.zeros(4, 3).long()
    crf.start_transitions.data[1] = crf.transitions.data[:, 1] = -np.inf
    likelihood, best, *grads = differentiated(
        sp, lambda x: [crf(x, tags), crf.decode(x)], [emissions.numpy()], crf.parameters(), mode
    )
    assert_same(best, tags)
    assert_close([likelihood, *grads], [np.zeros_like(x) for x in [likelihood, *grads]], scale=1)


def test_decoding_finds_the_best_of_the_allowed_paths():
    crf, emissions = nn.CRF(3), sp.randn(4, 20, 3)
    allowed = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 1, 1], [1, 0, 1, 0]], bool)
    paths = [
        path
        for path in itertools.product(range(3), repeat=4)
        if all(allowed[move] for move in itertools.pairwise([3, *path, 3]))
    ]
    best = [
        list(max(paths, key=lambda path: path_score(crf, emissions[:, row], path).item()))
        for row in range(20)
    ]
    assert crf.decode(emissions, allowed=sp.tensor(allowed)).transpose(0, 1).tolist() == best
    assert crf.decode(emissions).transpose(0, 1).tolist() != best
    with pytest.raises(ValueError, match="must have 4 rows"):
        crf.decode(emissions, allowed=sp.tensor(allowed[1:]))


@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells_match_pytorch(kind, mode, torch):
    ours, peer = twins(torch, lambda nn: getattr(nn, kind)(5, 19))

    def steps(cell):
        def run(x):
            states = cell(x[1], cell(x[0])), cell(x[0, 0])
            return [*states[0], *states[1]] if kind == "LSTMCell" else list(states)

        return run

    arrays = [sp.randn(2, 3, 5).numpy()]
    assert_close(
        differentiated(sp, steps(ours), arrays, ours.parameters(), mode),
        differentiated(torch, steps(peer), arrays, peer.parameters()),
    )


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_dropout_cuts_the_same_units_of_a_row_at_every_step(kind, mode):
    layer, plain, x = kind(5, 19, recurrent_dropout=0.5), kind(5, 19), sp.randn(6, 3, 5)
    plain.load_state_dict(layer.state_dict())
    run = mode(lambda x: layer(x)[0])
    sp.manual_seed(1)
    masks = nn.functional.dropout(sp.ones(3, 19), 0.5)
    sp.manual_seed(1)
    output = run(x)
    assert not sp.equal(run(x), output)
    layer.eval()
    assert_close(run(x), plain(x)[0])
    for row, mask in enumerate(masks):
        plain.weight_hh_l0.data.copy_(layer.weight_hh_l0.data * mask)
        assert_close(output[:, row], plain(x[:, row])[0])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: nn.SequencePool("median"), ValueError, "not 'median'"),
        (lambda x: nn.SequencePool()(x, [1, 5]), IndexError, "length 5 is out of range"),
        (lambda x: nn.SequencePool()(x, [1] * 4), ValueError, r"\(4,\) .* \(time, batch, ...\)"),
        (lambda x: nn.CRF(4).decode(x), ValueError, r"\(time, batch, 4\)"),
        (lambda x: nn.CRF(3).decode(x, x[..., 0]), TypeError, "must be boolean"),
        (lambda x: nn.CRF(3)(x, x[..., 0].long() * 3), IndexError, "tag 3 is out of range"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(sp.ones(4, 2, 3))
