"""The recurrent networks. PyTorch, the reference, reads each row alone and unpadded."""

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan.zoo.recurrent import AttentionTranslator, RecurrentLanguageModel, RecurrentTagger


def loaded(torch, peer, module):
    peer.load_state_dict({k: torch.tensor(x.numpy()) for k, x in module.state_dict().items()})
    return peer


def weights_of(torch, network):
    return {name: torch.tensor(x.numpy()) for name, x in network.state_dict().items()}


def test_the_translator_matches_pytorch(torch):
    network = AttentionTranslator(7, 9, 6, num_layers=2, dropout=0.5).eval()
    source, lengths, previous = sp.randint(7, (3, 5)), sp.tensor([5, 1, 3]), sp.randint(9, (3, 4))
    w, F = weights_of(torch, network), torch.nn.functional
    encoder = loaded(torch, torch.nn.LSTM(6, 3, 2, bidirectional=True), network.encoder)
    decoder = torch.nn.LSTM(6, 6, 2)
    decoder.load_state_dict({k: w[f"decoder.{k[-1]}.{k[:-3]}"] for k in decoder.state_dict()})

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    for row, logits in enumerate(network(source, lengths, previous)):
        embedded = w["source_embed.weight"][source[row].tolist()[: lengths[row].item()]] * 6**0.5
        encoded, (last, _) = encoder(embedded)
        values = F.layer_norm(encoded + embedded, [6])
        first = linear("bridge", last[-2:].flatten()).tanh().repeat(2, 1)
        inputs = w["out.weight"][previous[row].tolist()] * 6**0.5
        hidden, _ = decoder(inputs, (first, torch.zeros(2, 6)))
        context = F.scaled_dot_product_attention(hidden, linear("key", values), values)
        features = linear("combine", torch.cat([hidden, context], 1)).tanh()
        assert_close(logits, linear("out", features))


def test_the_tagger_matches_pytorch(torch):
    sizes = {"embedding_size": 5, "filters": 4, "hidden_size": 3}
    network = RecurrentTagger(7, 9, 4, [2], dropout=0.5, word_dropout=0.5, **sizes).eval()
    inputs = sp.randint(9, (3, 5, 6)), sp.randint(7, (3, 5)), sp.randint(2, (3, 5))
    w, F = weights_of(torch, network), torch.nn.functional
    rnn = loaded(torch, torch.nn.LSTM(41, 3, 2, bidirectional=True), network.rnn)
    scores, is_real = network(sp.tensor([5, 1, 3]), *inputs)
    for row, length in enumerate([5, 1, 3]):
        spellings, words, feature = (torch.tensor(x[row, :length].numpy()) for x in inputs)
        characters = w["characters.weight"][spellings].transpose(1, 2)
        spelt = F.conv1d(characters, w["spelling.weight"], w["spelling.bias"]).amax(2)
        joined = torch.cat([w["words.weight"][words], spelt, w["features.0.weight"][feature]], 1)
        expected = F.linear(rnn(joined)[0], w["out.weight"], w["out.bias"])
        assert_close(scores[row][is_real[row]], expected)


def test_the_tagger_hides_rare_words_in_training_and_spares_common_ones():
    network = RecurrentTagger(3, 2, 2, filters=1, hidden_size=1, num_layers=1, word_dropout=1)
    network.word_counts.copy_(sp.tensor([0, 3, 1e9]))
    inputs = sp.ones(2000).long(), sp.zeros(2000, 1, 3).long(), sp.tensor([[1], [2]] * 1000)
    noisy = network(*inputs).scores
    is_changed = (noisy != network.eval()(*inputs).scores).any(2).reshape(1000, 2).float()
    assert_close(is_changed.mean(0), sp.tensor([0.25, 0]), tolerance=0.1)


CELLS = ["lstm", "gru", "rnn"]


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("sizes", "tied"), [((7, 3, 5, 1), False), ((7, 3, 5, 3), False), ((7, 4, 4, 2), True)]
)
def test_the_weights_can_be_counted_without_building_them(cell, sizes, tied):
    network = RecurrentLanguageModel(*sizes, cell, tied=tied)
    built = sum(weight.numel() for weight in network.parameters())
    assert RecurrentLanguageModel.count_weights(*sizes, cell, tied=tied) == built


@pytest.mark.parametrize("cell", CELLS)
def test_two_windows_with_the_state_carried_equal_one(cell):
    network = RecurrentLanguageModel(7, 3, 5, 2, cell)
    tokens = sp.randint(7, (6, 2))
    first, state = network(tokens[:4])
    second, _ = network(tokens[4:], state)
    whole, _ = network(tokens)
    np.testing.assert_allclose(sp.cat([first, second]).numpy(), whole.numpy(), atol=1e-6)


def test_tying_needs_equal_sizes():
    with pytest.raises(ValueError, match="equal embedding and hidden sizes, not 3 and 5"):
        RecurrentLanguageModel(7, 3, 5, tied=True)
