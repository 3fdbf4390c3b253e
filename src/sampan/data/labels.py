"""The labels that a row's cells hold."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from sampan.data.dataset import Dataset
from sampan.data.files import normalized
from sampan.data.json_lines import as_text

_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)


# A list as Python or NumPy prints it: ['a', 'b'], ['a' 'b'], [1 2] or [np.str_('a')]
_LITERAL = r"""u?'(?:[^'\\]|\\.)*+'|u?"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+|True|False"""
_ITEM = re.compile(rf"(?:np\.\w++\()?({_LITERAL})\)?")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:{_ITEM.pattern}(?:\s*+,\s*+|\s++|(?=\])))*+\]")
_HALF_OPEN = re.compile(r"\([^,]++,[^,]+\]|\[[^,]++,[^,]+\)")  # a range, such as (0, 10]


def are_flags(values: Sequence[Any]) -> bool:
    """Whether most values say yes or no."""
    return sum(_answer(value) is not None for value in values) > len(values) / 2


def labels_of(
    table: Dataset, columns: Sequence[str], separator: str | None, strict: bool
) -> list[tuple[str, ...]]:
    """Several columns either each say yes or no to their own name, or each hold labels.

    If `strict`, a row without a label is an error, unless it says so with zeros or an empty list.
    """
    flags = len(columns) > 1 and all(are_flags(table[name]) for name in columns)
    has_ranges = any(_HALF_OPEN.fullmatch(str(cell)) for name in columns for cell in table[name])
    labels = []
    for position, cells in enumerate(zip(*(table[name] for name in columns), strict=True)):
        if flags:
            answers = list(map(_answer, cells))
            found = [name for name, answer in zip(columns, answers, strict=True) if answer]
            if strict and None in answers:
                at = answers.index(None)
                raise ValueError(
                    f"{table.where(position)}, column {columns[at]!r}: "
                    f"expected 0 or 1, but found {cells[at]!r}"
                )
        else:
            values = cells if has_ranges else map(_parsed, cells)  # where [0, 10] is a range too
            found = [label for value in values for label in _split(value, separator) if label]
            if strict and not found and not any(cell in ([], "[]") for cell in cells):
                raise ValueError(
                    f"{table.where(position)}: the label is empty (column {columns[0]!r}); "
                    "fill it in, or remove the row"
                )
        labels.append(tuple(dict.fromkeys(found)))
    return labels


def opens_with_a_header(examples: Dataset, classes: Collection[str]) -> bool:
    """Whether the first row's label is new and occurs nowhere else. If so, it warns."""
    counts = Counter(label for labels in examples["labels"] for label in labels)
    first = examples["labels"][0]
    is_alone = bool(first) and all(counts[x] == 1 and x not in classes for x in first)
    if not is_alone or not (classes or max(counts.values()) > 1):
        return False
    warnings.warn(
        f"{examples.where(0)}: the label {first[0]!r} occurs only here, so the row is left out as "
        "a header; if it is an example, add a header above it",
        stacklevel=2,
    )
    return True


def warn_of_strays(examples: Dataset) -> None:
    """Point at a label that looks like a slip: another's respelling, or a row of totals."""
    counts = Counter(label for labels in examples["labels"] for label in labels)
    rare = [count for count in counts.values() if count < 5]
    lone_is_odd = len(examples) >= 20 and len(rare) <= min(2, len(counts) - 2)
    spellings: dict[str, str] = {}
    for label, count in counts.most_common():
        usual = spellings.setdefault(plain_label(label), label)
        if usual != label or (count == 1 and lone_is_odd):
            position = next(k for k, labels in enumerate(examples["labels"]) if label in labels)
            doubt = "occurs only here" if usual == label else f"is much like {usual!r}"
            warnings.warn(
                f"{examples.where(position)}: the label {label!r} {doubt}; "
                "it is kept as a class of its own",
                stacklevel=2,
            )
            return


def plain_label(label: str) -> str:
    """Without what respellings of one label differ in."""
    return re.sub(r"\.0*$", "", normalized("NFKC", label).casefold())


def _answer(value: Any) -> bool | None:
    return _ANSWERS.get(as_text(value).strip().lower())


def _parsed(cell: Any) -> Any:
    """The list that a cell spells in JSON or as Python prints one, or else the cell itself."""
    if isinstance(cell, str) and (text := cell.strip()).startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return [str(item) for item in json.loads(text)]
        if _PRINTED_LIST.fullmatch(text):
            with contextlib.suppress(ValueError, SyntaxError):
                return [str(ast.literal_eval(item)) for item in _ITEM.findall(text)]
    return cell


def _split(cell: Any, separator: str | None) -> list[str]:
    if not isinstance(cell, list):
        cell = as_text(cell).split(separator) if separator else [cell]
    return [as_text(item).strip() for item in cell]
