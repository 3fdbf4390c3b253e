"""Texts with labels, from whichever kind of file holds them.

That is a table, lines of `label text`, or fastText's lines with any number of `__label__` words.
To predict, it may also be plain lines of text.
"""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sampan.data.dataset import Dataset, Origin
from sampan.data.files import Files, filled_lines, normalized, paths_of, split_lines, suffix_of
from sampan.data.tables.cells import as_text
from sampan.data.tables.columns import file_of, has_header, matching_columns, typed
from sampan.data.tables.dialect import (
    DECLARATION,
    NO_DELIMITER,
    Row,
    is_like_a_name,
)
from sampan.data.tables.reader import TableFile, join_tables
from sampan.data.tables.roles import Names, Role, are_flags, as_answer, header_names, holds, resolve
from sampan.data.text.corpora import parse_lines

FORMATS = ("table", "label-text", "text")

TEXT = Role(
    "text",
    "--text ",
    names=[
        ("text", "文本"),
        ("sentence", "review", "comment", "content", "body", "message", "tweet", "question",
         "phrase", "document", "utterance", "review_text", "comment_text", "评论", "内容", "句子"),
    ],
    pairs=[
        ("sentence1", "sentence2"),
        ("sentence_a", "sentence_b"),
        ("text1", "text2"),
        ("text_a", "text_b"),
        ("question1", "question2"),
        ("question", "sentence"),
        ("premise", "hypothesis"),
    ],
    kind="text",
)  # fmt: skip
LABEL = Role(
    "label",
    "--label ",
    names=[
        ("label", "labels", "gold_label", "标签"),
        ("class", "category", "categories", "target", "sentiment", "polarity", "topic", "intent",
         "tag", "tags", "类别", "分类"),
    ],
    kind="classes",
)  # fmt: skip

_ENOUGH_LINES = 5  # fewer may share a pattern by chance
_TABLE_SUFFIXES = (".csv", ".tsv")
_MARKED = re.compile(r"(?<!\S)__label__(\S+)\s*")
_CODE = re.compile(r"[-+]?\d+|[A-Za-z]+[:_]\w+")  # as prose seldom begins

# A list as Python or NumPy prints it: ['a', 'b'], ['a' 'b'], [1 2] or [np.str_('a')]
_LITERAL = r"""u?'(?:[^'\\]|\\.)*+'|u?"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+|True|False"""
_ITEM = re.compile(rf"(?:np\.\w++\()?({_LITERAL})\)?")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:{_ITEM.pattern}(?:\s*+,\s*+|\s++|(?=\])))*+\]")
_HALF_OPEN = re.compile(r"\([^,]++,[^,]+\]|\[[^,]++,[^,]+\)")  # a range, such as (0, 10]


class Labelled(NamedTuple):
    inputs: Dataset  # the files' own columns
    examples: Dataset  # "texts" and, if there are any, "labels": a tuple of strings each
    text: tuple[str, ...]  # the columns that were chosen
    label: tuple[str, ...]


def read_labelled(
    files: Files,
    *,
    text: Sequence[str] = (),
    label: Sequence[str] = (),
    format: str | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """The fields "texts" and "labels", a tuple of strings each, of tables or `label text` lines.

    `text` and `label` name columns, and `format` is "table" or "label-text"; by default they are
    worked out from the files. `separator` splits a cell into several labels.
    """
    return read_with_roles(
        files, text=text, label=label, format=format, separator=separator, encoding=encoding
    ).examples


def read_with_roles(
    files: Files,
    *,
    text: Sequence[str] = (),
    label: Sequence[str] = (),
    encoding: str = "utf-8",
    need_labels: bool = True,
    format: str | None = None,
    separator: str | None = None,
    known_text: Sequence[str] = (),
    known_label: Sequence[str] = (),
    known_classes: Collection[str] = (),
) -> Labelled:
    """As `read_labelled`; without `need_labels`, also unlabelled tables and plain lines.

    The `known_` arguments are the columns and classes that a model was trained with, and are used
    where they fit.
    """
    if format and format not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    if format == "text" and need_labels:
        raise ValueError("labels are needed here, but the format 'text' has none")
    text, label = ([names] if isinstance(names, str) else names for names in (text, label))
    chosen = {"text": text, "label": label}
    remembered = {"text": known_text, "label": known_label}
    names, classes = header_names([TEXT, LABEL], chosen, remembered), frozenset(known_classes)
    are_columns = any(chosen.values())

    def read(path: str) -> Dataset:
        file = TableFile.sniff(path, names, encoding)
        found = format or _recognise(file, are_columns, classes, need_labels)
        if found == "label-text":
            return _parse_label_lines(file, classes, need_labels)
        table = file.parse() if found == "table" else parse_lines(file.text, file.name)
        if not (need_labels or format or (found == "table" and has_header(table))):
            _warn_of_a_lone_name(table, file.name)
        return table

    inputs = join_tables([read(path) for path in paths_of(files)])
    text, label = _find_columns(inputs, chosen, remembered, classes, need_labels)
    columns = ([as_text(value).strip() for value in inputs[name]] for name in text)
    examples = inputs.with_fields(texts=zip(*columns, strict=True)).select("texts")
    if need_labels and not any(map(any, examples["texts"])):
        raise ValueError(f"{file_of(inputs)}: every text is empty (column {text[0]!r})")
    if label:
        examples = examples.with_fields(labels=_labels_of(inputs, label, separator, need_labels))
    if need_labels and not has_header(inputs) and _opens_with_a_header(examples, classes):
        inputs, examples = inputs[1:], examples[1:]
    if need_labels and not classes:
        _warn_of_strays(examples)
    return Labelled(inputs, examples, text, label)


def plain_label(label: str) -> str:
    """Without what respellings of one label differ in."""
    return re.sub(r"\.0*$", "", normalized("NFKC", label).casefold())


# The format


def _recognise(
    file: TableFile, are_columns: bool, classes: Collection[str], need_labels: bool
) -> str:
    """One of `FORMATS`. The user may have said that there `are_columns`, by choosing some."""
    name, dialect = file.name, file.dialect
    if dialect is None or DECLARATION.match(file.text):
        return "table"
    lines = [line for _, line in filled_lines(file.text)]
    delimiter, rows, header = dialect
    called_a_table = suffix_of(name) in _TABLE_SUFFIXES
    even = dialect.evenness > 0.9

    if _is_marked(lines) and header is None and not (called_a_table and even and delimiter != "\t"):
        return "label-text"
    if delimiter == NO_DELIMITER:
        quoted = any(line.startswith('"') for line in lines)
        is_chosen = (
            header is not None and file.names.count(rows[header].cells, only_chosen=True) > 0
        )
        is_table = is_chosen or (
            called_a_table and (header is not None or (quoted and not need_labels))
        )
    elif header is not None and (called_a_table or file.names.count(rows[header].cells) > 1):
        is_table = True
    else:
        convincing = even and (header is not None or are_columns or len(rows) >= _ENOUGH_LINES)
        is_table = delimiter == "\t" or (not _is_prose(rows) and (called_a_table or convincing))
        if is_table and not (need_labels or called_a_table or are_columns or header is not None):
            warnings.warn(
                f"{name}: the lines are split into columns at {delimiter!r}; "
                "if each is one text, use --set format=text",
                stacklevel=2,
            )
    if is_table:
        return "table"

    known = sum(line.split(None, 1)[0] in classes for line in lines) / len(lines) >= 0.9
    if not need_labels:
        return _lines_to_predict(name, known, len(lines), header == 0)
    # In "spam, buy now" the first word is a cell.
    if even and (called_a_table or all(" " not in row.cells[0].strip() for row in rows)):
        return "table"
    if known or _begin_with_labels(lines):
        return "label-text"
    if called_a_table or even:
        return "table"
    raise ValueError(
        f"{name} has no labels that can be recognised: it is not a table, and its lines begin "
        "with too many different words; if those are labels, use --set format=label-text"
    )


def _lines_to_predict(name: str, known: bool, count: int, like_a_header: bool) -> str:
    """A text may begin with a label's word or be a column's name, so say what was decided."""
    if known and count >= _ENOUGH_LINES:
        found, other, reading = "label-text", "text", "each line's first word is taken for a label"
    elif known:
        found, other, reading = "text", "label-text", "each line's first word is taken for text"
    elif like_a_header and count > 1:
        found, other, reading = "text", "table", "the first line is taken for text, not a header"
    else:
        return "text"
    warnings.warn(f"{name}: {reading}; if that is wrong, use --set format={other}", stacklevel=2)
    return found


def _is_prose(rows: Sequence[Row]) -> bool:
    """In sentences, a space follows a comma or semicolon."""
    later = [cell for row in rows for cell in row.cells[1:] if cell]
    return sum(cell.startswith(" ") for cell in later) > len(later) / 2


def _is_marked(lines: Sequence[str]) -> bool:
    """Whether these are fastText's lines."""
    top = lines[:1000]
    return sum(bool(_MARKED.search(line)) for line in top) >= len(top) / 2


def _begin_with_labels(lines: Sequence[str]) -> bool:
    """Whether first words are codes, or else repeat far more than those of sentences do."""
    words = [line.split(None, 1)[0] for line in lines]
    if sum(len(line.split(None, 1)) for line in lines) < 1.5 * len(lines):
        return False
    counts = Counter(words)
    unique = [word for word in words if counts[word] == 1]
    numbered = len(unique) == len(words) > 10
    odd = sum(not _CODE.fullmatch(word) for word in unique)
    return not numbered and odd <= max(0.02 * len(words), 2 if len(counts) < len(words) else 0)


def _warn_of_a_lone_name(table: Dataset, name: str) -> None:
    """For a file that was read without a header: over one column, little would give one away."""
    if suffix_of(name) in _TABLE_SUFFIXES and len(table.names) == 1 < len(table):
        first = table[table.names[0]][0].strip()
        if is_like_a_name(first):
            warnings.warn(
                f"{table.where(0)} is taken for text, not a header; "
                f"if that is wrong, use --text {first!r}",
                stacklevel=2,
            )


def _parse_label_lines(file: TableFile, classes: Collection[str], need_labels: bool) -> Dataset:
    """The fields "label" and "text". A first line of two words may be a header."""
    filled = list(filled_lines(file.text))
    marked = _is_marked([line for _, line in filled])
    lines = filled if need_labels else list(enumerate(split_lines(file.text), 1))
    top = Row(filled[0][0], filled[0][1].split())
    may_be_names = len(top.cells) == 2 and len(filled) > 1
    is_named = may_be_names and file.names.count(top.cells) == 2
    if is_named:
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
        origins.append(Origin(file.name, number))
    table = Dataset({"label": labels, "text": texts}, origins)
    is_doubtful = may_be_names and not (is_named or marked) and all(map(is_like_a_name, top.cells))
    labelled = table.with_fields(labels=zip(labels))
    if need_labels and is_doubtful and _opens_with_a_header(labelled, classes):
        return table[1:]
    return table


# The columns


def _find_columns(
    table: Dataset,
    chosen: dict[str, Sequence[str]],
    remembered: dict[str, Sequence[str]],
    classes: Collection[str],
    need_labels: bool,
) -> tuple[Names, Names]:
    """Those of the text and of the labels. Labels that are not needed must be evident."""
    text = replace(TEXT, count=len(remembered["text"]) or 1)
    label = replace(LABEL, classes=classes)
    if not need_labels:
        if len(table.names) == 1 and len(chosen["text"] or remembered["text"]) <= 1:
            return (table.names[0],), ()
        present = [name for name in chosen["label"] if matching_columns(table, name)]
        chosen, label = chosen | {"label": present}, replace(label, kind=None, required=False)
        if text.count == 1 and not has_header(table):
            text = replace(text, advice="if each line is one text, use --set format=text")
    # Numbers mean the same only in the same layout, which the labels' place must confirm.
    if not has_header(table) and not all(
        name in table.names and holds(typed(table, name), classes) for name in remembered["label"]
    ):
        remembered = {}
    found = resolve(table, [text, label], chosen, remembered)
    return found["text"], found["label"]


# The labels


def _labels_of(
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
            answers = list(map(as_answer, cells))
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


def _opens_with_a_header(examples: Dataset, classes: Collection[str]) -> bool:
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


def _warn_of_strays(examples: Dataset) -> None:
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
