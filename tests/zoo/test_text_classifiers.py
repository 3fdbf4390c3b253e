"""Each padded row must give what PyTorch gives for that row alone."""

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan.zoo.text_classifiers import SUMMARIES, BagClassifier, EmbeddingClassifier

TOKENS, LENGTHS = [[3, 1, 4, 1, 5], [2, 6, 5, 5, 5], [4, 4, 4, 4, 4]], [5, 2, 1]


def summary_in_torch(torch, kind, weights, tokens):
    x = weights["embed.weight"][tokens]  # (time, width)
    if kind == "average":
        return x.mean(0)
    if kind == "cnn":
        banks = [[weights[f"summary.banks.{n}.{x}"] for x in ("weight", "bias")] for n in range(3)]
        maps = [torch.conv1d(x.T, w, b, padding=w.shape[2] - 1) for w, b in banks]
        return torch.cat([each.relu().amax(1) for each in maps])
    rnn = getattr(torch.nn, kind.upper())(4, 3, bidirectional=True)
    rnn.load_state_dict({name: weights[f"summary.rnn.{name}"] for name in rnn.state_dict()})
    return rnn(x)[0].amax(0)


@pytest.mark.parametrize("texts", [1, 2])
@pytest.mark.parametrize("kind", SUMMARIES)
def test_an_embedding_classifier_matches_pytorch(torch, kind, texts):
    network = EmbeddingClassifier(7, 2, kind, 4, 3, texts=texts).eval()
    weights = {name: torch.tensor(x.numpy()) for name, x in network.state_dict().items()}
    inputs = [TOKENS, LENGTHS, TOKENS[::-1], LENGTHS[::-1]][: 2 * texts]
    rows = [
        summary_in_torch(torch, kind, weights, x[:n]) for x, n in zip(TOKENS, LENGTHS, strict=True)
    ]
    features = torch.stack(rows)
    if texts == 2:
        u, v = features, features.flip(0)
        joined = torch.cat([u, v, (u - v).abs(), u * v], 1)
        features = (joined @ weights["compare.weight"].T + weights["compare.bias"]).relu()
    expected = features @ weights["out.weight"].T + weights["out.bias"]
    assert_close(network(*map(sp.tensor, inputs)), expected)


def test_a_bag_is_a_linear_layer_on_a_unit_vector():
    network = BagClassifier(4, 2)
    network.scales.copy_(sp.tensor([0.0, 3.0, 4.0, 2.0]))
    for parameter in network.parameters():
        parameter.data.copy_(sp.randn_like(parameter))
    vectors = np.array([[0, 0.6, 0.8, 0], [0, 0, 0, 1], [0, 0, 0, 0]], "f4")
    expected = vectors @ network.weight.detach().numpy() + network.bias.detach().numpy()
    assert_close(network(sp.tensor([[1, 2], [3, 0], [0, 0]])), expected)
