"""Sentences and pairs of them, from line-aligned files or from tables."""

from __future__ import annotations

from pathlib import Path

from sampan.data import Dataset, find_column, read_aligned, read_lines, read_table
from sampan.data.text import Files
from sampan.tasks.translate.settings import Settings

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


def read_pairs(files: Files, settings: Settings) -> Dataset:
    """The fields "source" and "target". Two files are line-aligned, unless named as tables."""
    paths = _paths(files)
    if len(paths) == 2 and not are_tables(files):
        return read_aligned({"source": paths[0], "target": paths[1]}, encoding=settings.encoding)
    named = [name for name in (settings.text, settings.label) if name]
    table = read_table(files, columns=named, encoding=settings.encoding)
    if len(table.names) < 2 or (len(table.names) > 2 and len(named) < 2):
        raise ValueError(
            f"{paths[0]} has the columns {', '.join(table.names)}; give two line-aligned files, "
            "source and then target, or a table with --text and --label naming its two columns"
        )
    source, target = (name and find_column(table, name) for name in (settings.text, settings.label))
    others = (name for name in table.names if name not in (source, target))
    source, target = source or next(others), target or next(others)
    if source == target:
        raise ValueError(f"--text and --label both name the column {source}")
    pairs = table.map(_sentence, source).map(_sentence, target)
    return pairs.with_fields(source=pairs[source], target=pairs[target]).select("source", "target")


def read_sources(files: Files, settings: Settings) -> tuple[Dataset, list[str]]:
    """The files' own columns, and the sentences to translate: by default a table's first column."""
    if not (settings.text or are_tables(files)):
        lines = read_lines(files, encoding=settings.encoding)
        return lines, list(lines["text"])
    named = [settings.text] if settings.text else []
    table = read_table(files, columns=named, encoding=settings.encoding)
    column = find_column(table, settings.text) if settings.text else table.names[0]
    return table, list(table.map(_sentence, column)[column])


def are_tables(files: Files) -> bool:
    names = (str(path).lower().removesuffix(".gz") for path in _paths(files))
    return any(name.endswith(_TABLE_SUFFIXES) for name in names)


def _paths(files: Files) -> list[str | Path]:
    return [files] if isinstance(files, str | Path) else list(files)


def _sentence(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a sentence must be text, not {value!r}")
    return value
