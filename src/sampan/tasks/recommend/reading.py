"""Finding the users, items and ratings in a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sampan.data import Dataset, read_table
from sampan.data.files import Files
from sampan.data.header import plain_name
from sampan.data.numeric import numbers
from sampan.data.table import file_of, find_column, has_header, list_columns, matching_columns
from sampan.tasks.recommend.settings import Settings

# By the setting that can name the column, in the order of a table without a header. A name may be
# followed by "id".
_USUAL_NAMES = {
    "user": ("user", "u", "customer", "member", "reviewer", "用户"),
    "item": ("item", "i", "movie", "film", "product", "book", "song", "isbn", "asin", "商品"),
    "label": ("rating", "score", "stars", "label", "评分"),
}


class Layout(NamedTuple):
    """How a table was laid out, which is a hint about the next."""

    names: Sequence[str]  # of all its columns
    roles: dict[str, str]  # the column of each role

    def is_whole(self) -> bool:
        roles = self.roles
        return roles.keys() == _USUAL_NAMES.keys() and all(
            isinstance(name, str) and name in self.names for name in roles.values()
        )

    def places(self, width: int) -> dict[str, int]:
        """In a table without a header: the same places if it is as wide, or else the same order.

        One that is too narrow lacks the ratings, and then the items.
        """
        known = {role: self.names.index(self.roles[role]) for role in list(_USUAL_NAMES)[:width]}
        if width == len(self.names):
            return known
        return {role: place for place, role in enumerate(sorted(known, key=known.__getitem__))}


class Ratings(NamedTuple):
    inputs: Dataset  # the files' own columns
    examples: Dataset  # a field for each role: ids as text, and "label" as numbers
    layout: Layout


_USUAL_LAYOUT = Layout(("1", "2", "3"), {"user": "1", "item": "2", "label": "3"})


def read_ratings(
    files: Files,
    settings: Settings,
    known: Layout | None,
    roles: Sequence[str] = tuple(_USUAL_NAMES),
) -> Ratings:
    """Columns are those of `settings`, or else of the `known` layout, or else the usual ones."""
    known = known or _USUAL_LAYOUT
    expected = [name for role in _USUAL_NAMES for name in _names(role, settings)]
    expected += known.roles.values()
    table = read_table(files, columns=expected, encoding=settings.encoding)
    columns = {role: _column(table, role, settings, known) for role in roles}
    if len(set(columns.values())) < len(columns):
        chosen = ", ".join(f"{role} is {name!r}" for role, name in columns.items())
        raise ValueError(f"{file_of(table)}: one column cannot serve twice, but {chosen}")
    fields = {
        role: numbers(table, name) if role == "label" else table.map(as_id, name)[name]
        for role, name in columns.items()
    }
    return Ratings(table, table.with_fields(**fields).select(*fields), Layout(table.names, columns))


def as_id(value: object) -> str:
    """Ids are text, so that 7 in JSON and "7" in CSV are the same, and "007" is another."""
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError("the id is empty")
    return text


def _names(role: str, settings: Settings) -> list[str]:
    given = getattr(settings, role)
    return [given] if given else [name + end for name in _USUAL_NAMES[role] for end in ("", "id")]


def _column(table: Dataset, role: str, settings: Settings, known: Layout) -> str:
    if given := getattr(settings, role):
        return find_column(table, given)
    if has_header(table):
        name = known.roles[role]
        found = [] if name.isdecimal() else matching_columns(table, name)
        found = found or [x for x in table.names if plain_name(x) in _names(role, settings)]
    else:
        places = known.places(len(table.names))
        found = [table.names[places[role]]] if role in places else []
    if len(found) == 1:
        return found[0]
    noun, flag = ("rating", "--label ") if role == "label" else (role, f"--set {role}=")
    otherwise = ", or to list items give predict --set top_k=N" if role == "item" else ""
    raise ValueError(
        f"{file_of(table)} has {'more than one' if found else 'no'} {noun} column; "
        f"name it with {flag}COLUMN{otherwise}; {list_columns(table)}"
    )
