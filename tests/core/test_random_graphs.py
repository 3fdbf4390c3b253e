"""Random programs give the same results, gradients and side effects compiled as eagerly."""

import pytest
import random_graphs
from helpers import examples


@pytest.mark.sampled(0.2)
@pytest.mark.parametrize("seed", range(examples(40)))
def test_compiled_matches_eager(seed, device):
    random_graphs.check(seed, device)


@pytest.mark.parametrize("seed", range(examples(2)))
@pytest.mark.slow
def test_an_accelerator_matches_the_cpu_eagerly(seed, accelerator):
    random_graphs.check(seed, accelerator, mode=lambda function: function)
