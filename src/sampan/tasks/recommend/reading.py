"""Finding the users, items and ratings in a table."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.data import Dataset, find_column, numbers, read_table
from sampan.data.header import plain_name
from sampan.data.table import file_of, has_header, list_columns
from sampan.data.text import Files
from sampan.tasks.recommend.settings import Settings

# By the setting that can name the column, in the order of a table without a header. A name may be
# followed by "id".
_USUAL_NAMES = {
    "user": ("user", "u", "customer", "member", "reviewer", "用户"),
    "item": ("item", "i", "movie", "film", "product", "book", "song", "isbn", "asin", "商品"),
    "label": ("rating", "score", "stars", "label", "评分"),
}


def read_ratings(
    files: Files, settings: Settings, roles: Sequence[str] = tuple(_USUAL_NAMES)
) -> tuple[Dataset, Dataset]:
    """The files' own columns, and a field for each role: ids as text, and "label" as numbers."""
    expected = [name for role in _USUAL_NAMES for name in _names(role, settings)]
    table = read_table(files, columns=expected, encoding=settings.encoding)
    columns = {role: _column(table, role, settings) for role in roles}
    if len(set(columns.values())) < len(columns):
        chosen = ", ".join(f"{role} is {name!r}" for role, name in columns.items())
        raise ValueError(f"{file_of(table)}: one column cannot serve twice, but {chosen}")
    fields = {
        role: numbers(table, name) if role == "label" else table.map(as_id, name)[name]
        for role, name in columns.items()
    }
    return table, table.with_fields(**fields).select(*fields)


def as_id(value: object) -> str:
    """Ids are text, so that 7 in JSON and "7" in CSV are the same, and "007" is another."""
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError("the id is empty")
    return text


def _names(role: str, settings: Settings) -> list[str]:
    given = getattr(settings, role)
    return [given] if given else [name + end for name in _USUAL_NAMES[role] for end in ("", "id")]


def _column(table: Dataset, role: str, settings: Settings) -> str:
    if given := getattr(settings, role):
        return find_column(table, given)
    if has_header(table):
        found = [name for name in table.names if plain_name(name) in _names(role, settings)]
    else:
        found = table.names[list(_USUAL_NAMES).index(role) :][:1]
    if len(found) == 1:
        return found[0]
    noun, flag = ("rating", "--label ") if role == "label" else (role, f"--set {role}=")
    otherwise = ", or to list items give predict --set top_k=N" if role == "item" else ""
    raise ValueError(
        f"{file_of(table)} has {'more than one' if found else 'no'} {noun} column; "
        f"name it with {flag}COLUMN{otherwise}; {list_columns(table)}"
    )
