import numpy as np
import pytest

import sampan as sp
from sampan.zoo.recurrent import RecurrentLanguageModel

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
