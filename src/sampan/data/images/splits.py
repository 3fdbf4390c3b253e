"""Telling training, validation and test data apart by their names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

Split: TypeAlias = Literal["train", "valid", "test"]

TITLES = {"train": "training", "valid": "validation", "test": "test"}

_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}
_FEW_FOLDERS = 4


def split_of(name: str) -> Split | None:
    """The split that the last telling word of a name stands for."""
    name = name.lower().replace("t10k", "test").replace("data_batch", "train")  # MNIST, CIFAR
    words = re.findall("[a-z]+", re.sub("(set|data|images)", " ", name))
    return next((_WORDS[word] for word in reversed(words) if word in _WORDS), None)


def is_split_name(name: str) -> bool:
    return name.lower() in _WORDS


def split_folders(names: Sequence[str]) -> dict[str, Split]:
    """Those among sibling folders that are splits, and none if the folders look like classes.

    "train" beside "bus" is a class, and so are "bullet train" and "test tube" among many.
    """
    exact = {name: _WORDS[name.lower()] for name in names if is_split_name(name)}
    loose = {name: split for name in names if (split := split_of(name))}
    if len(set(loose.values())) > 1 and (
        len(set(exact.values())) > 1 or len(names) <= _FEW_FOLDERS
    ):
        return loose
    return exact if len(exact) == len(names) else {}


def chosen(parts: Mapping[str, Split | None], split: Split | None, holder: str) -> list[str]:
    """The parts that belong to `split`. None is asked for only if the parts are of one kind."""
    kinds = set(parts.values())
    if kinds == {None} or (split is None and len(kinds) == 1):
        return list(parts)
    if split and split in kinds:
        return [name for name, kind in parts.items() if kind == split]
    listing = "; ".join(
        f"{title}: {_briefly([name for name in parts if parts[name] == kind])}"
        for kind, title in [*TITLES.items(), (None, "other")]
        if kind in kinds
    )
    fault = f"holds no {TITLES[split]} data" if split else "holds several splits"
    raise ValueError(f"{holder} {fault}; name what you mean ({listing})")


def _briefly(names: Sequence[str]) -> str:
    return " ".join(names if len(names) <= 5 else [*names[:2], "...", names[-1]])
