"""The People's Daily corpus: `word/pos` items, with entities in brackets as `[a/x b/y]nt`."""

from __future__ import annotations

import re

from sampan.data.dataset import Dataset
from sampan.data.lines import read_lines
from sampan.data.text import Files

_IDENTIFIER = re.compile(r"^\s*\d{8}-\d+-\d+-\d+(/m)?")
_ITEM = re.compile(r"(?P<opens>\[)?(?P<word>.+?)/(?P<pos>\w+)(?:\]/?(?P<kind>\w+))?")


def read_peoples_daily(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """The fields "words", "pos" and "entities", without the identifier that begins a line.

    Entities are the bracketed spans, tagged B-, I-, L- or U- and their kind; the rest is O.
    """
    lines = read_lines(files, encoding=encoding).map(_parse, "text", into="items")
    lines = lines.filter(lambda line: bool(line["items"][0]))
    names = ("words", "pos", "entities")
    fields = {name: [items[k] for items in lines["items"]] for k, name in enumerate(names)}
    return lines.with_fields(**fields).select(*names)


def _parse(line: str) -> tuple[list[str], list[str], list[str]]:
    words: list[str] = []
    parts_of_speech: list[str] = []
    entities: list[str] = []
    start = None  # of the entity that is open
    for written in _IDENTIFIER.sub("", line).split():
        item = _ITEM.fullmatch(written)
        if not item:
            raise ValueError(f"expected word/pos, but found {written!r}")
        if item["opens"]:
            if start is not None:
                raise ValueError(f"{written!r} opens an entity within another")
            start = len(words)
        words.append(item["word"])
        parts_of_speech.append(item["pos"])
        entities.append("O")
        if item["kind"]:
            if start is None:
                raise ValueError(f"{written!r} closes an entity that no [ opened")
            length = len(words) - start
            places = "U" if length == 1 else f"B{'I' * (length - 2)}L"
            entities[start:] = [f"{place}-{item['kind']}" for place in places]
            start = None
    if start is not None:
        raise ValueError(f"the entity that opens at {words[start]!r} is never closed")
    return words, parts_of_speech, entities
