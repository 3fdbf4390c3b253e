"""The units that a language model can predict, and how text is cut into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sampan.data.files import MAX_TEXT_BYTES, Files, normalized, read_text

# A token in both units: it ends each sentence of words, and is the context of a text's first token.
LINE_END = "\n"


class Unit(NamedTuple):
    split: Callable[[str], Sequence[str]]
    join: Callable[[Sequence[str]], str]


def _split_characters(text: str) -> str:
    return normalized("NFC", text)  # an accent is the same whether or not it is composed


def _split_words(text: str) -> list[str]:
    lines = _split_characters(text).split(LINE_END)
    return [token for line in lines for token in (*line.split(), LINE_END)][:-1]


def _join_words(words: Sequence[str]) -> str:
    return LINE_END.join(line.strip() for line in " ".join(words).split(LINE_END))


UNITS = {"character": Unit(_split_characters, "".join), "word": Unit(_split_words, _join_words)}


def read_tokens(files: Files, unit: str, encoding: str) -> Sequence[str]:
    """The tokens of all the files, one after another."""
    paths = [files] if isinstance(files, str | Path) else files
    if not paths:
        raise ValueError("no text files were given")
    # Some corpora are one line.
    texts = [read_text(path, encoding, longest_line=MAX_TEXT_BYTES) for path in paths]
    if unit == "word":  # a file's last line is a sentence too, whether or not it was ended
        texts = [text.removesuffix(LINE_END) + LINE_END for text in texts]
    return UNITS[unit].split("".join(texts))
