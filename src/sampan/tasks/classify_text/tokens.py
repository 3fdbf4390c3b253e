"""Splitting text in any script, with no dictionary."""

from __future__ import annotations

import re

from sampan.data.files import normalized

# Scripts without spaces between words: Thai and Lao, Myanmar, Khmer, kana, and Han
_UNSPACED = (
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
    r"\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
# `\w` leaves out the accents and vowel signs of Latin, Hebrew, Arabic and the scripts of India.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_TOKEN = re.compile(rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])+|\S")


def split(text: str) -> list[str]:
    """Words, and single characters for punctuation and for scripts such as Chinese.

    Full-width letters and their like become ordinary ones.
    """
    return _TOKEN.findall(normalized("NFKC", text))
