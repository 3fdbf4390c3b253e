"""Random programs give the same results, gradients and side effects compiled as eagerly."""

import pytest
import random_graphs
from helpers import examples


@pytest.mark.parametrize("seed", range(examples(40)))
def test_compiled_matches_eager(seed, device):
    random_graphs.check(seed, device)
