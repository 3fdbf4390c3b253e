"""Honest validation: telling examples apart, and holding out only what no training has seen.

Examples with the same input are duplicates, whatever their targets. They stay on one side of a
split, and a model remembers the inputs that it has learnt, for the run that continues from it.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sampan.data import Dataset
from sampan.ir.node import Array

MAX_REMEMBERED = 100_000  # inputs, in a model's file
_KEPT_BYTES = 5  # of each one's hash; a new input then passes for a learnt one once in 10 million
_FEWEST_TO_CLEAR = 30  # inputs; if none of so many was learnt, then hardly a tenth of all was
_PARTIAL = "?"  # before the text of a `Learnt`, whose alphabet lacks it


@dataclass(frozen=True)
class Part:
    """Examples, with a 64-bit hash of each one's input and one of its target."""

    examples: Any
    inputs: Array
    targets: Array

    @staticmethod
    def of(examples: Any, pairs: Iterable[tuple[Any, Any]]) -> Part:
        """`pairs` are JSON values, which may hold arrays, bytes, dates and paths."""
        joined = bytearray()
        for given, target in pairs:
            joined += _hash(given) + _hash(target)
        return Part(examples, *np.frombuffer(joined, "<u8").reshape(-1, 2).T)

    def __len__(self) -> int:
        return len(self.inputs)

    def where(self, mask: Array) -> Part:
        if mask.all():
            return self
        return Part(self.examples[np.flatnonzero(mask)], self.inputs[mask], self.targets[mask])

    def fingerprint(self) -> str:
        """By which a resumed run knows its data."""
        digest = hashlib.sha256(self.inputs.tobytes() + self.targets.tobytes()).hexdigest()
        return f"{len(self):,} examples with the hash {digest[:16]}"


@dataclass(frozen=True)
class Learnt:
    """The inputs that a model and its ancestors were trained on, as short hashes.

    Of more than `MAX_REMEMBERED` it has the lowest, which are a random sample: a bottom-k sketch.
    """

    lowest: Array = field(default_factory=lambda: np.empty(0, "<u8"))  # sorted
    is_partial: bool = False  # whether the file of one of those models did not say

    def including(self, inputs: Array) -> Learnt:
        return Learnt(np.union1d(self.lowest, _shortened(inputs))[:MAX_REMEMBERED], self.is_partial)

    def may_include(self, inputs: Array) -> Array:
        """Once a sample has met any of `inputs`, it clears only those within its range."""
        found = np.isin(_shortened(inputs), self.lowest)
        return found | ~self._covers(inputs) if found.any() else found

    def may_miss(self, inputs: Array) -> bool:
        """Whether many of `inputs` could have been learnt, although `may_include` clears them."""
        is_covered = self._covers(inputs)
        is_too_few = not is_covered.all() and is_covered.sum() < _FEWEST_TO_CLEAR
        return self.is_partial or bool(is_too_few and not self.may_include(inputs).any())

    def to_text(self) -> str:
        kept = self.lowest.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_KEPT_BYTES]
        return _PARTIAL * self.is_partial + base64.b64encode(kept.tobytes()).decode()

    @staticmethod
    def from_text(text: str | None) -> Learnt:
        """None is for a file that does not say."""
        if text is None:
            return Learnt(is_partial=True)
        content = base64.b64decode(text.removeprefix(_PARTIAL))
        kept = np.frombuffer(content, np.uint8).reshape(-1, _KEPT_BYTES)
        hashes = np.pad(kept, [(0, 0), (0, 8 - _KEPT_BYTES)]).view("<u8").ravel()
        return Learnt(np.sort(hashes), text.startswith(_PARTIAL))

    def _covers(self, inputs: Array) -> Array:
        """Which of `inputs` it would have kept, had they been learnt."""
        if len(self.lowest) < MAX_REMEMBERED:
            return np.ones(len(inputs), bool)
        return np.asarray(_shortened(inputs) <= self.lowest[-1])


@dataclass(frozen=True)
class Splitter:
    """Chooses examples to hold out at random."""

    groups: Array  # a number for each example, which its duplicates share
    is_new: Array  # whether each is unknown to the model that training starts from
    seed: int
    old_run: Mapping[str, str] | None = None  # what a run of version 0.1 says of its data

    @staticmethod
    def of(inputs: Array, learnt: Learnt, seed: int) -> Splitter:
        return Splitter(inputs, ~learnt.may_include(inputs), seed)

    @staticmethod
    def by_position(count: int, seed: int, old_run: Mapping[str, str]) -> Splitter:
        """As version 0.1 split, for its runs: each example stands alone."""
        return Splitter(np.arange(count), np.ones(count, bool), seed, old_run)

    def choose(self, share: float, strata: Sequence[Any] | None = None) -> Array:
        """A mask of that share of the distinct inputs, and of each stratum if there are `strata`.

        They come from the new ones, of which at least half are left to learn.
        """
        firsts = np.sort(np.unique(self.groups, return_index=True)[1])
        new = firsts[self.is_new[firsts]]
        if len(new) < min(len(self.groups), 2):
            return np.zeros(len(self.groups), bool)
        if len(new) < len(firsts):
            share = min(share * len(firsts) / len(new), max(share, 0.5))
        rows = Dataset(
            {"first": new, "stratum": new if strata is None else [strata[n] for n in new]}
        )
        _, held = rows.split(share, self.seed, stratify=None if strata is None else "stratum")
        return np.isin(self.groups, self.groups[np.asarray(held["first"])])

    def leaves_unseen(self, is_held: Array) -> bool:
        """Whether anything that is held out is new, and has no duplicate among the rest."""
        return bool((self.is_new & ~np.isin(self.groups, self.groups[~is_held]))[is_held].any())


@dataclass(frozen=True)
class Split:
    """What a run learns and what it does not, and what the model that it starts from has learnt."""

    whole: Part  # all that the training files hold
    training: Part
    held_out: Part | None  # the rest of that, or the validation files
    inherited: Learnt
    is_old_run: bool = False  # version 0.1 chose its best epoch on all that it held out

    @functools.cached_property
    def unseen(self) -> Part | None:
        """What may be scored: `held_out`, without what this run or an earlier one learns."""
        if not self.held_out:
            return None
        inputs = self.held_out.inputs
        is_seen = np.isin(inputs, self.training.inputs) | self.inherited.may_include(inputs)
        return None if is_seen.all() else self.held_out.where(~is_seen)

    @property
    def validation(self) -> Part | None:
        """What is watched during training."""
        return self.held_out if self.is_old_run else self.unseen

    def identity(self) -> dict[str, Any]:
        """What must stay the same to resume the run."""
        parts = {"training": self.training, "validation": self.validation}
        hashes = {name: part.fingerprint() for name, part in parts.items() if part}
        return {"examples": hashes, "inherited": self.inherited.to_text()}


def _shortened(hashes: Array) -> Array:
    return hashes & np.uint64((1 << 8 * _KEPT_BYTES) - 1)


def _as_json(value: Any) -> Any:
    """For what JSON lacks. An object's address, which differs in each process, is never used."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, datetime.date | datetime.timedelta | decimal.Decimal | os.PathLike):
        return str(value)
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    if array.dtype.kind not in "OU":  # the width of a text depends on its neighbours
        return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    if array.ndim == 0 and array.item() is value:
        raise TypeError(
            f"examples that hold a {type(value).__name__} cannot be told apart; have the task's "
            "`pairs` give text, numbers, arrays or bytes for them"
        )
    return array.tolist()


_to_json = json.JSONEncoder(default=_as_json).encode


def _hash(value: Any) -> bytes:
    return hashlib.blake2b(_to_json(value).encode(), digest_size=8).digest()
