"""Sentences and pairs of them, from line-aligned files or from tables."""

from __future__ import annotations

from dataclasses import replace

from sampan.data import Dataset, read_aligned, read_lines
from sampan.data.files import Files, paths_of, suffix_of
from sampan.data.tables.columns import has_header
from sampan.data.tables.reader import read_tables
from sampan.data.tables.roles import Role, header_names, resolve, worded_columns
from sampan.tasks.translate.settings import Settings

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
# Over words or short phrases, nothing else tells a header from a pair.
_LANGUAGES = (
    "src", "tgt", "trg", "input", "output", "original", "translation",
    "ar", "cs", "de", "en", "es", "fr", "hi", "it", "ja", "ko", "nl", "pl", "pt", "ru", "tr", "zh",
    "arabic", "czech", "german", "english", "spanish", "french", "hindi", "italian", "japanese",
    "korean", "dutch", "polish", "portuguese", "russian", "turkish", "chinese", "中文", "英文",
)  # fmt: skip
_ALIGNED = "give two line-aligned files, source and then target"

SOURCE = Role(
    "text", "--text ", [("source",)], "any", hints=_LANGUAGES, noun="source", advice=_ALIGNED
)
TARGET = Role("label", "--label ", [("target",)], "any", noun="target", advice=_ALIGNED)


def read_pairs(files: Files, settings: Settings) -> tuple[Dataset, Settings]:
    """The fields "source" and "target", and `settings` with the columns that they came from."""
    paths = paths_of(files)
    if _are_aligned(files):
        sides = {"source": paths[0], "target": paths[1]}
        return read_aligned(sides, encoding=settings.encoding), settings
    table = _read_table(files, settings)
    (source,), (target,) = resolve(table, [SOURCE, TARGET], vars(settings)).values()
    pairs = table.map(_sentence, source).map(_sentence, target)
    pairs = pairs.with_fields(source=pairs[source], target=pairs[target]).select("source", "target")
    if has_header(table):
        settings = replace(settings, text=source, label=target)
    return pairs, settings


def read_sources(files: Files, settings: Settings) -> tuple[Dataset, list[str]]:
    """The files' own columns, and the sentences to translate: by default, the first of words."""
    if not (settings.text or are_tables(files)):
        lines = read_lines(files, encoding=settings.encoding)
        return lines, list(lines["text"])
    table = _read_table(files, settings)
    named = resolve(table, [replace(SOURCE, required=False)], vars(settings))["text"]
    column = (named or [x.name for x in worded_columns(table, table.names)] or table.names)[0]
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


def _read_table(files: Files, settings: Settings) -> Dataset:
    return read_tables(files, header_names([SOURCE, TARGET], vars(settings)), settings.encoding)


def _sentence(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a sentence must be text, not {value!r}")
    return value
