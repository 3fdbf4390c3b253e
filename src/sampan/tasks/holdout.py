"""Honest validation: telling examples apart, and holding out only what no training has seen.

Examples with the same input are duplicates, whatever their targets. They stay on one side of a
split, and a model remembers the inputs that it has learnt, for the run that continues from it.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sampan.data import Dataset
from sampan.ir.node import Array

MAX_REMEMBERED = 100_000  # inputs, in a model's file
_KEPT_BYTES = 5  # of each one's hash; a new input then passes for a learnt one once in 10 million


@dataclass(frozen=True)
class Hashes:
    """A 64-bit hash of each example's input, and one of its target."""

    inputs: Array
    targets: Array

    @staticmethod
    def of(pairs: Iterable[tuple[Any, Any]]) -> Hashes:
        """From JSON values, which may hold arrays and bytes."""
        joined = bytearray()
        for given, target in pairs:
            joined += _hash(given) + _hash(target)
        return Hashes(*np.frombuffer(joined, "<u8").reshape(-1, 2).T)

    def __getitem__(self, positions: Array) -> Hashes:
        return Hashes(self.inputs[positions], self.targets[positions])

    def fingerprint(self) -> str:
        """By which a resumed run knows its data."""
        digest = hashlib.sha256(self.inputs.tobytes() + self.targets.tobytes()).hexdigest()
        return f"{len(self.inputs):,} examples with the hash {digest[:16]}"


@dataclass(frozen=True)
class Learnt:
    """The inputs that a model and its ancestors were trained on, as short hashes.

    Of more than `MAX_REMEMBERED` it has the lowest, which are a random sample: a bottom-k sketch.
    """

    lowest: Array = field(default_factory=lambda: np.empty(0, "<u8"))  # sorted

    def including(self, inputs: Array) -> Learnt:
        return Learnt(np.union1d(self.lowest, _shortened(inputs))[:MAX_REMEMBERED])

    def may_include(self, inputs: Array) -> Array:
        """Once a sample has met any of `inputs`, it clears only those within its range."""
        hashes = _shortened(inputs)
        found = np.isin(hashes, self.lowest)
        is_sample = len(self.lowest) >= MAX_REMEMBERED
        return np.asarray(
            found | (hashes > self.lowest[-1]) if is_sample and found.any() else found
        )

    def to_text(self) -> str:
        kept = self.lowest.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_KEPT_BYTES]
        return base64.b64encode(kept.tobytes()).decode()

    @staticmethod
    def from_text(text: str) -> Learnt:
        kept = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, _KEPT_BYTES)
        return Learnt(np.sort(np.pad(kept, [(0, 0), (0, 8 - _KEPT_BYTES)]).view("<u8").ravel()))


@dataclass(frozen=True)
class Splitter:
    """Chooses examples to hold out at random."""

    groups: Array  # a number for each example, which its duplicates share
    is_new: Array  # whether each is unknown to the model that training starts from
    seed: int
    is_by_position: bool = False

    @staticmethod
    def of(inputs: Array, learnt: Learnt, seed: int) -> Splitter:
        return Splitter(inputs, ~learnt.may_include(inputs), seed)

    @staticmethod
    def by_position(count: int, seed: int) -> Splitter:
        """As version 0.1 split, for its runs: each example stands alone."""
        return Splitter(np.arange(count), np.ones(count, bool), seed, is_by_position=True)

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


def _shortened(hashes: Array) -> Array:
    return hashes & np.uint64((1 << 8 * _KEPT_BYTES) - 1)


def _as_json(value: Any) -> Any:
    """For what JSON lacks: arrays, NumPy's numbers and bytes."""
    if isinstance(value, np.generic):
        return value.item()
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


_to_json = json.JSONEncoder(default=_as_json).encode


def _hash(value: Any) -> bytes:
    return hashlib.blake2b(_to_json(value).encode(), digest_size=8).digest()
