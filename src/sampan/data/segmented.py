"""Segmented Chinese: a sentence a line, with spaces between its words."""

from __future__ import annotations

from sampan.data.dataset import Dataset
from sampan.data.lines import read_lines
from sampan.data.text import Files


def read_segmented(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """The fields "characters" and "tags".

    B, M and E tag the beginning, middle and end of a word, and S a word of a single character.
    """
    sentences = read_lines(files, encoding=encoding).map(str.split, "text", into="words")
    sentences = sentences.filter(lambda sentence: bool(sentence["words"]))
    return sentences.with_fields(
        characters=[list("".join(words)) for words in sentences["words"]],
        tags=[list("".join(map(_tags, words))) for words in sentences["words"]],
    ).select("characters", "tags")


def _tags(word: str) -> str:
    return "S" if len(word) == 1 else f"B{'M' * (len(word) - 2)}E"
