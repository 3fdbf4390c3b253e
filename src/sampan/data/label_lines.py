"""Lines of `label text`, and fastText's lines with any number of `__label__` words."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

from sampan.data.dataset import Dataset, Origin
from sampan.data.delimited import Row
from sampan.data.files import filled_lines, split_lines
from sampan.data.header import count_names

_MARKED = re.compile(r"(?<!\S)__label__(\S+)\s*")
_CODE = re.compile(r"[-+]?\d+|[A-Za-z]+[:_]\w+")  # as prose seldom begins


def is_marked(lines: Sequence[str]) -> bool:
    """Whether these are fastText's lines."""
    top = lines[:1000]
    return sum(bool(_MARKED.search(line)) for line in top) >= len(top) / 2


def known_share(lines: Sequence[str], labels: Collection[str]) -> float:
    """The share of these lines whose first word is one of the labels."""
    return sum(line.split(None, 1)[0] in labels for line in lines) / len(lines)


def begin_with_labels(lines: Sequence[str]) -> bool:
    """Whether first words are codes, or else repeat far more than those of sentences do."""
    words = [line.split(None, 1)[0] for line in lines]
    if sum(len(line.split(None, 1)) for line in lines) < 1.5 * len(lines):
        return False
    counts = Counter(words)
    unique = [word for word in words if counts[word] == 1]
    numbered = len(unique) == len(words) > 10
    odd = sum(not _CODE.fullmatch(word) for word in unique)
    return not numbered and odd <= max(0.02 * len(words), 2 if len(counts) < len(words) else 0)


def parse_label_lines(text: str, name: str, names: Collection[str], keep_blank: bool) -> Dataset:
    """The fields "label" and "text". A first line of two of the column `names` is a header."""
    filled = list(filled_lines(text))
    marked = is_marked([line for _, line in filled])
    lines = list(enumerate(split_lines(text), 1)) if keep_blank else filled
    top = Row(filled[0][0], filled[0][1].split())
    if count_names(top, names) == len(top.cells) == 2 and len(filled) > 1:
        lines = [(number, line) for number, line in lines if number > top.line]
    labels, texts, origins = [], [], []
    for number, line in lines:
        if marked:
            found = _MARKED.findall(line)
            label, rest = found[0] if len(found) == 1 else found or "", _MARKED.sub("", line)
        else:
            label, rest, *_ = *line.split(None, 1), "", ""
        labels.append(label)
        texts.append(rest.strip())
        origins.append(Origin(name, number))
    return Dataset({"label": labels, "text": texts}, origins)
