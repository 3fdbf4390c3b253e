"""The loss of a language model, and the figures reported for a text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Vocabulary
from sampan.data.batches import Windows
from sampan.nn import CrossEntropyLoss, Module
from sampan.nn import functional as F
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.tasks.language_model.units import LINE_END

# Evaluation reads up to 32 parts of a text side by side, for speed. Each part starts from an empty
# state, so parts are kept long. No training setting matters here: a text has one score.
_MOST_ROWS = 32
_MIN_ROW_LENGTH = 2000
_WINDOW = 64


class TokenLoss(CrossEntropyLoss):
    """Cross-entropy of logits (time, batch, vocabulary) against targets (time, batch)."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1), target.flatten())


class LineScorer:
    """Gives the log-probability of each line of token numbers, of which the first is context.

    Lines of like length are read side by side, a window at a time, so none is too long.
    """

    def __init__(self, network: Module) -> None:
        def losses(inputs: Tensor, targets: Tensor, state: Any) -> tuple[Tensor, Any]:
            logits, state = network(inputs, state)
            each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            return each.reshape(targets.shape).sum(0), state

        self._losses = compile(losses, static=True)

    @no_grad()
    def __call__(self, lines: Sequence[NDArray[np.int32]]) -> list[float]:
        totals = np.zeros(len(lines))
        order = np.argsort([len(line) for line in lines])
        for first in range(0, len(lines), _MOST_ROWS):
            rows = order[first : first + _MOST_ROWS]
            table = np.full((len(lines[rows[-1]]), len(rows)), IGNORE_INDEX, np.int32)
            for column, row in enumerate(rows):
                table[: len(lines[row]), column] = lines[row]
            state = None
            for start in range(0, len(table) - 1, _WINDOW):
                part = table[start : start + _WINDOW + 1]  # (time + 1, rows)
                losses, state = self._losses(tensor(part[:-1].clip(0)), tensor(part[1:]), state)
                totals[rows] -= losses.numpy()
        return [float(total) for total in totals]


def windows(tokens: Sequence[str], vocabulary: Vocabulary, rows: int, window: int) -> Windows:
    (start,) = vocabulary.encode([LINE_END])
    return Windows(vocabulary.encode(tokens), rows, window, start)


def evaluation_windows(tokens: Sequence[str], vocabulary: Vocabulary) -> Windows:
    rows = min(max(len(tokens) // _MIN_ROW_LENGTH, 1), _MOST_ROWS)
    return windows(tokens, vocabulary, rows, _WINDOW)


def scores(
    loss: float, tokens: Sequence[str], vocabulary: Vocabulary, left_out: int
) -> dict[str, float]:
    """The report for a text on which the network's mean loss, in nats a token, is `loss`.

    The network gives one probability for all unknown tokens together, often a high one. So that
    nonsense does not pass for likely text, it is shared equally among the `left_out` tokens of the
    training text and one more, which stands for any other.
    """
    unknown = vocabulary.count_unknown(tokens)
    loss += unknown * math.log(left_out + 1) / len(tokens)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {"loss": loss, "perplexity": perplexity, "tokens": len(tokens), "unknown": unknown}
