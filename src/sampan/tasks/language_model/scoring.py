"""The loss of a language model, and the figures reported for a text."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sampan.core.tensor import Tensor
from sampan.data import Vocabulary, Windows
from sampan.nn import CrossEntropyLoss
from sampan.tasks.language_model.units import LINE_END

# Evaluation reads up to 32 parts of a text side by side, for speed. Each part starts from an empty
# state, so parts are kept long. No training setting matters here: a text has one score.
_MAX_ROWS = 32
_MIN_ROW_LENGTH = 2000
_WINDOW = 64


class TokenLoss(CrossEntropyLoss):
    """Cross-entropy of logits (time, batch, vocabulary) against targets (time, batch)."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1), target.flatten())


def windows(tokens: Sequence[str], vocabulary: Vocabulary, rows: int, window: int) -> Windows:
    (start,) = vocabulary.encode([LINE_END])
    return Windows(vocabulary.encode(tokens), rows, window, start)


def evaluation_windows(tokens: Sequence[str], vocabulary: Vocabulary) -> Windows:
    rows = min(max(len(tokens) // _MIN_ROW_LENGTH, 1), _MAX_ROWS)
    return windows(tokens, vocabulary, rows, _WINDOW)


def scores(loss: float, tokens: Sequence[str], vocabulary: Vocabulary) -> dict[str, float]:
    """The report for a text whose mean loss, in nats a token, is `loss`."""
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    unknown = sum(token not in vocabulary for token in tokens)
    return {"loss": loss, "perplexity": perplexity, "tokens": len(tokens), "unknown": unknown}
