import numpy as np
import pytest

from sampan.tasks.language_model import Sampler

LOGITS = np.log([100.0, 1, 2, 3, 4])  # the first is the unknown token's


@pytest.mark.parametrize(
    ("temperature", "top_k", "odds"),
    [
        (1, None, [0, 1, 2, 3, 4]),
        (0.5, None, [0, 1, 4, 9, 16]),
        (1, 2, [0, 0, 0, 3, 4]),
        (1, 99, [0, 1, 2, 3, 4]),
        (0, None, [0, 0, 0, 0, 1]),
    ],
)
def test_draws_follow_the_tempered_distribution(temperature, top_k, odds):
    sampler, draws = Sampler(temperature, top_k, seed=0), 5000
    counts = np.bincount([sampler.draw(LOGITS) for _ in range(draws)], minlength=len(LOGITS))
    chances = np.divide(odds, sum(odds))
    deviations = np.sqrt(draws * chances * (1 - chances))
    assert (abs(counts - draws * chances) <= 4 * deviations).all()
