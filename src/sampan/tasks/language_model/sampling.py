"""Drawing a continuation from a language model, one token at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import Vocabulary
from sampan.ir.node import Array


class Sampler:
    """Draws tokens from softmax(logits / temperature), among the `top_k` likeliest."""

    def __init__(self, temperature: float, top_k: int | None, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"the temperature must be finite and at least 0, not {temperature}")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top-k must be at least 1, not {top_k}")
        if seed is not None and seed < 0:
            raise ValueError(f"the seed must be at least 0, not {seed}")
        self._temperature = temperature
        self._top_k = top_k
        self._random = np.random.default_rng(seed)

    def draw(self, logits: Array) -> int:
        """One token's number, for logits (vocabulary,). It is never the unknown token's."""
        first = Vocabulary.UNKNOWN + 1
        scores = logits[first:]
        if self._top_k is None or self._top_k >= len(scores):
            return first + self._choose(scores)
        candidates = np.argpartition(scores, -self._top_k)[-self._top_k :]
        candidates.sort()  # a partition's order depends on the processor
        return first + int(candidates[self._choose(scores[candidates])])

    def _choose(self, scores: Array) -> int:
        # The largest logit after adding Gumbel noise follows the softmax. Scaling the noise
        # rather than the logits makes a temperature of zero the plain maximum.
        return int((scores + self._random.gumbel(0, self._temperature, len(scores))).argmax())

    def continuation(
        self, predict: Callable[[Tensor, Any], tuple[Tensor, Any]], context: Sequence[int]
    ) -> Iterator[int]:
        """Tokens without end, to follow `context`. `predict` sees one token, (1, 1), a call."""
        state = None
        while True:
            for token in context:
                logits, state = predict(tensor([[token]]), state)
            context = [self.draw(logits.numpy().ravel())]
            yield context[0]
