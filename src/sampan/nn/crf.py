"""A linear-chain conditional random field, on `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from sampan.core.functions import cat, where
from sampan.core.scan import scan
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.creation import full, ones, zeros
from sampan.core.tensor.decorators import widened
from sampan.ir import dtypes
from sampan.ir.primitives.indexed import check_index
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn import init
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import blank_parameter

# A score of -inf becomes this, so that a tag which no path reaches has a gradient of 0, not NaN.
_FORBIDDEN = -1e30

Pair = tuple[Tensor, Tensor]


class CRF(Module):
    """Scores whole sequences of tags: each tag's emission, plus each transition between two.

    `transitions[i, j]` scores tag `j` after tag `i`. `emissions` is (time, batch, tags), and `tags`
    and `mask` are (time, batch); `batch_first` exchanges those two axes. The chain joins the steps
    where the boolean `mask` is true, across any holes; the other steps may hold anything.
    """

    def __init__(
        self, num_tags: int, batch_first: bool = False, **placement: Unpack[Placement]
    ) -> None:
        if num_tags < 1:
            raise ValueError(f"CRF: num_tags must be positive, not {num_tags}")
        self.num_tags = num_tags
        self.batch_first = batch_first
        self.start_transitions = blank_parameter(num_tags)
        self.end_transitions = blank_parameter(num_tags)
        self.transitions = blank_parameter(num_tags, num_tags)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Draw the scores afresh, as the constructor does."""
        for scores in (self.start_transitions, self.end_transitions, self.transitions):
            init.uniform_(scores, -0.1, 0.1)

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None) -> Tensor:
        """The log-likelihood of each row's tags, (batch,). That of an empty row is zero."""
        tags = self._per_step("tags", tags, emissions)
        emissions, mask = self._prepared(emissions, mask)
        tags = wrap(check_index(node_of(where(mask, tags, 0)), self.num_tags, "CRF: tag"))
        totals, _ = self._sweep(emissions, mask, lambda paths: (paths.logsumexp(1), None))
        log_partition = where(mask.any(0), totals.logsumexp(1), 0.0)
        return (self._score(emissions, tags, mask) - log_partition).to(self.transitions.dtype)

    def decode(
        self, emissions: Tensor, mask: Tensor | None = None, allowed: Tensor | None = None
    ) -> Tensor:
        """The likeliest tags, by Viterbi's algorithm. Masked steps get -100, the ignored label.

        The boolean `allowed[i, j]` says whether tag `j` may follow tag `i`. It has one more row,
        for the start, and one more column, for the end.
        """
        emissions, mask = self._prepared(emissions, mask)
        best, origins = self._sweep(
            emissions, mask, lambda paths: (paths.amax(1), paths.argmax(1)), allowed
        )

        def step_back(tag: Tensor, step: Pair) -> Pair:
            origin, is_real = step
            earlier = origin.gather(1, tag[:, None])[:, 0]
            return where(is_real, earlier, tag), where(is_real, tag, IGNORE_INDEX)

        tags: Tensor = scan(step_back, best.argmax(1), (origins, mask), reverse=True)[1]
        return self._swapped(tags)

    def extra_repr(self) -> str:
        return f"{self.num_tags}, batch_first={self.batch_first}"

    def _sweep(
        self,
        emissions: Tensor,
        mask: Tensor,
        merge: Callable[[Tensor], tuple[Tensor, Any]],
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """The merged score of the whole paths that end in each tag, and each step's notes.

        `merge` turns the scores (batch, previous tag, tag) into (batch, tag), and a note.
        """
        start, transitions, end = self._finite_weights(allowed)

        def advance(state: Pair, step: Pair) -> tuple[Pair, Any]:
            (scores, has_begun), (emission, is_real) = state, step
            merged, note = merge(scores[:, :, None] + transitions)
            arrived = where(has_begun[:, None], merged, start) + emission
            return (where(is_real[:, None], arrived, scores), has_begun | is_real), note

        batch = emissions.shape[1]
        state = zeros(batch, self.num_tags, dtype=start.dtype), zeros(batch, dtype=dtypes.bool_)
        (scores, _), notes = scan(advance, state, (emissions, mask))
        return scores + end, notes

    def _score(self, emissions: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        """The score of one path in each row. One extra tag stands for "before the first step"."""
        start, transitions, end = self._finite_weights()

        def remember(previous: Tensor, step: Pair) -> Pair:
            tag, is_real = step
            return where(is_real, tag, previous), previous

        last, previous = scan(remember, full(tags.shape[1:], self.num_tags), (tags, mask))
        moves = cat([transitions, start[None]])[previous, tags]
        emitted = emissions.gather(2, tags[:, :, None])[:, :, 0]
        return where(mask, moves + emitted, 0.0).sum(0) + F.pad(end, (0, 1))[last]

    def _finite_weights(self, allowed: Tensor | None = None) -> tuple[Tensor, ...]:
        parameters = self.start_transitions, self.transitions, self.end_transitions
        weights: list[Tensor] = list(map(widened, parameters))  # a path's score is a long sum
        if allowed is not None:
            if node_of(allowed).shape != (self.num_tags + 1,) * 2:
                raise ValueError(
                    f"CRF: allowed {describe(allowed.shape)} must have {self.num_tags + 1} rows "
                    "and columns: one for each tag, and then the start and the end"
                )
            masks = allowed[-1, :-1], allowed[:-1, :-1], allowed[:-1, -1]
            weights = [where(*pair, _FORBIDDEN) for pair in zip(masks, weights, strict=True)]
        return tuple(weight.clamp(min=_FORBIDDEN) for weight in weights)

    def _prepared(self, emissions: Tensor, mask: Tensor | None) -> Pair:
        """Both with time first, and the emissions finite, with zeros in place of their padding."""
        if mask is None:
            mask = ones(emissions.shape[:2], dtype=dtypes.bool_)
        mask = self._per_step("mask", mask, emissions)
        if mask.dtype is not dtypes.bool_:
            raise TypeError(f"CRF: the mask must be boolean, not {mask.dtype.name}; use .bool()")
        emissions = widened(self._swapped(emissions).to(self.transitions.dtype))
        return where(mask[:, :, None], emissions.clamp(min=_FORBIDDEN), 0.0), mask

    def _per_step(self, name: str, values: Tensor, emissions: Tensor) -> Tensor:
        """Tags or a mask, checked against the emissions, as (time, batch)."""
        axes = "batch, time" if self.batch_first else "time, batch"
        if node_of(emissions).shape[2:] != (self.num_tags,):
            raise ValueError(
                f"CRF: emissions {describe(emissions.shape)} must have the shape "
                f"({axes}, {self.num_tags})"
            )
        if node_of(values).shape != emissions.shape[:2]:
            raise ValueError(
                f"CRF: {name} {describe(values.shape)} must have the shape ({axes}) "
                f"of emissions {describe(emissions.shape)}"
            )
        return self._swapped(values)

    def _swapped(self, sequences: Tensor) -> Tensor:
        """From the caller's order of axes to time first, or back."""
        return sequences.transpose(0, 1) if self.batch_first else sequences
