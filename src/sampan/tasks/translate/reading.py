"""Sentences and pairs of them, from line-aligned files or from tables."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sampan.data import Dataset, read_aligned, read_lines, read_table
from sampan.data.files import Files, name_of, paths_of, suffix_of
from sampan.data.roles import worded_columns
from sampan.data.table import find_column, has_header
from sampan.tasks.translate.settings import Settings

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_USUAL_COLUMNS = ("source", "target")


def read_pairs(files: Files, settings: Settings) -> Dataset:
    """The fields "source" and "target"."""
    return read_pairs_and_columns(files, settings)[0]


def read_pairs_and_columns(files: Files, settings: Settings) -> tuple[Dataset, Settings]:
    """Also returns `settings` with the columns that were read, for the model to remember."""
    paths = paths_of(files)
    if _are_aligned(files):
        sides = {"source": paths[0], "target": paths[1]}
        return read_aligned(sides, encoding=settings.encoding), settings
    named = [name for name in (settings.text, settings.label) if name]
    table = read_table(files, columns=named or _USUAL_COLUMNS, encoding=settings.encoding)
    source, target = map(partial(_column, table), (settings.text, settings.label), _USUAL_COLUMNS)
    if len(table.names) != 2 and not (source and target):
        raise ValueError(
            f"{name_of(paths[0])} is not two columns of sentences; give two line-aligned files, "
            "source and then target, or a table with --text and --label naming its two columns"
        )
    others = (name for name in table.names if name not in (source, target))
    source, target = source or next(others), target or next(others)
    if source == target:
        raise ValueError(f"--text and --label both name the column {source}")
    pairs = table.map(_sentence, source).map(_sentence, target)
    pairs = pairs.with_fields(source=pairs[source], target=pairs[target]).select(*_USUAL_COLUMNS)
    if has_header(table):
        settings = replace(settings, text=source, label=target)
    return pairs, settings


def read_sources(files: Files, settings: Settings) -> tuple[Dataset, list[str]]:
    """The files' own columns, and the sentences to translate: by default, the first of words."""
    if not (settings.text or are_tables(files)):
        lines = read_lines(files, encoding=settings.encoding)
        return lines, list(lines["text"])
    named = [settings.text] if settings.text else []
    table = read_table(files, columns=named or _USUAL_COLUMNS, encoding=settings.encoding)
    column = _column(table, settings.text, "source") or (worded_columns(table) or table.names)[0]
    return table, list(table.map(_sentence, column)[column])


def refuse_idle_columns(settings: Settings, *groups: Files) -> None:
    """Columns that were given would be ignored if no group of files is a table."""
    if (settings.text or settings.label) and all(map(_are_aligned, groups)):
        raise ValueError(
            "two files are read as line-aligned, and have no columns for --text or --label; "
            f"if they are tables, end their names in one of {', '.join(_TABLE_SUFFIXES)}"
        )


def are_tables(files: Files) -> bool:
    return any(suffix_of(path) in _TABLE_SUFFIXES for path in paths_of(files))


def _are_aligned(files: Files) -> bool:
    return len(paths_of(files)) == 2 and not are_tables(files)


def _column(table: Dataset, given: str | None, usual: str) -> str | None:
    if given:
        return find_column(table, given)
    return next((name for name in table.names if name.casefold() == usual), None)


def _sentence(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a sentence must be text, not {value!r}")
    return value
