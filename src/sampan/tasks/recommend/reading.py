"""Finding the users, items and ratings in a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sampan.data import Dataset
from sampan.data.files import Files
from sampan.data.tables.cells import stripped
from sampan.data.tables.columns import has_header, numbers
from sampan.data.tables.reader import read_tables
from sampan.data.tables.roles import Role, header_names, resolve
from sampan.tasks.recommend.settings import Settings


def _or_with_id(*names: str) -> list[tuple[str, ...]]:
    return [tuple(name + end for name in names for end in ("", "id"))]


USER = Role(
    "user", "--set user=", _or_with_id("user", "u", "customer", "member", "reviewer", "用户")
)
ITEM = Role(
    "item",
    "--set item=",
    _or_with_id("item", "i", "movie", "film", "product", "book", "song", "isbn", "asin", "商品"),
    advice="to list items, give predict --set top_k=N",
)
RATING = Role(
    "label", "--label ", _or_with_id("rating", "score", "stars", "label", "评分"), noun="rating"
)
ROLES = {role.name: role for role in (USER, ITEM, RATING)}  # as in a table without a header


class Layout(NamedTuple):
    """How a table was laid out, which is a hint about the next."""

    names: Sequence[str]  # of all its columns
    roles: dict[str, str]  # the column of each role

    def is_whole(self) -> bool:
        roles = self.roles
        return roles.keys() == ROLES.keys() and all(
            isinstance(name, str) and name in self.names for name in roles.values()
        )

    def expected_in(self, table: Dataset) -> dict[str, str]:
        """The same columns. Without a header, a table of another width has them in the same order.

        One that is too narrow lacks the ratings, and then the items.
        """
        if has_header(table):
            return self.roles
        width = len(table.names)
        places = {role: self.names.index(self.roles[role]) for role in list(ROLES)[:width]}
        if width != len(self.names):
            places = {role: k for k, role in enumerate(sorted(places, key=places.__getitem__))}
        return {role: table.names[place] for role, place in places.items()}


class Ratings(NamedTuple):
    inputs: Dataset  # the files' own columns
    examples: Dataset  # a field for each role: ids as text, and "label" as numbers
    layout: Layout


_USUAL_LAYOUT = Layout(("1", "2", "3"), {"user": "1", "item": "2", "label": "3"})


def read_ratings(
    files: Files,
    settings: Settings,
    known: Layout | None,
    roles: Sequence[str] = tuple(ROLES),
) -> Ratings:
    """Columns are those of `settings`, or else of the `known` layout, or else the usual ones."""
    known, chosen = known or _USUAL_LAYOUT, vars(settings)
    names = header_names(list(ROLES.values()), chosen, known.roles)
    table = read_tables(files, names, settings.encoding)
    found = resolve(table, [ROLES[role] for role in roles], chosen, known.expected_in(table))
    columns = {role: name for role, (name,) in found.items()}
    fields = {
        role: numbers(table, name) if role == "label" else table.map(as_id, name)[name]
        for role, name in columns.items()
    }
    return Ratings(table, table.with_fields(**fields).select(*fields), Layout(table.names, columns))


def as_id(value: object) -> str:
    """Ids are text, so that 7 in JSON and "7" in CSV are the same, and "007" is another."""
    text = stripped(value)
    if not text:
        raise ValueError("the id is empty")
    return text
