import json

import pytest
import safetensors.numpy
from helpers import assert_close
from published_bert import CONFIG, MINI_LM, from_hub, hidden_states, tiny_weights

import sampan as sp
from sampan.zoo import Bert


def loaded(config, arrays):
    bert = Bert.from_config(config).eval()
    bert.load_published({name: sp.tensor(x) for name, x in arrays.items()})
    return bert


def assert_matches(torch, encode, config, arrays, tokens):
    """The second row is padded, and the first is a pair."""
    segments, lengths = [[0, 0, 0, 1, 1], [0] * 5], [5, 3]
    with sp.no_grad():
        hidden = encode(*map(sp.tensor, (tokens, segments, lengths)))
    for row, end in enumerate(lengths):
        expected = hidden_states(torch, config, arrays, tokens[row][:end], segments[row][:end])
        assert_close(hidden[row, :end], expected)


def test_hidden_states_match_pytorch(torch, mode):
    encode = mode(loaded(CONFIG, tiny_weights()).forward)
    assert_matches(torch, encode, CONFIG, tiny_weights(), [[2, 5, 3, 8, 3], [2, 9, 3, 7, 7]])


def test_a_published_models_hidden_states_match_pytorch(torch):
    config = json.loads(from_hub(MINI_LM, "config.json").read_text())
    arrays = safetensors.numpy.load_file(from_hub(MINI_LM, "model.safetensors"))
    tokens = [[101, 7592, 102, 2088, 102], [101, 2204, 102, 0, 0]]
    assert_matches(torch, loaded(config, arrays), config, arrays, tokens)


def test_the_names_of_older_models_and_of_those_with_heads_are_read():
    older = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tiny_weights().items()
    }
    assert_close(loaded(CONFIG, older).state_dict(), loaded(CONFIG, tiny_weights()).state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "roberta"}, "its model_type is 'roberta', and only 'bert'"),
        ({"hidden_act": "relu"}, "its hidden_act is 'relu'"),
        ({"hidden_size": "8"}, "its hidden_size cannot be '8'"),
        ({"num_hidden_layers": 3}, "its weights lack encoder.layer.2.attention.self.query.weight"),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"intermediate_size": 16}, r"linear1.weight has shape \(12, 8\), expected \(16, 8\)"),
    ],
)
def test_another_network_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        loaded(CONFIG | changes, tiny_weights())
