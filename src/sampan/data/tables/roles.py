"""Which columns of a table play the roles that a task declares.

    USER = Role("user", "--set user=", names=[("user", "customer")])
    RATING = Role("label", "--label ", names=[("rating",)], kind="number")

    table = read_tables(files, header_names([USER, RATING], chosen), encoding)
    columns = resolve(table, [USER, RATING], chosen)  # {"user": ("Customer",), "label": ("stars",)}

`chosen` is a mapping such as the task's settings, which has the user's choice under a role's name.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any, Literal, TypeAlias

from sampan.data.dataset import Dataset
from sampan.data.tables.cells import as_text, is_figure, plain_name
from sampan.data.tables.columns import (
    Column,
    file_of,
    find_column,
    has_header,
    has_phrases,
    list_columns,
    matching_columns,
    typed,
    varies,
)
from sampan.data.tables.dialect import HeaderNames

Names: TypeAlias = tuple[str, ...]

_BOOKKEEPING = {"id", "idx", "index", "date", "time", "timestamp", "url", "split", "fold"}
_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)


@dataclass(frozen=True)
class Role:
    """What a task wants of a table.

    If no name settles it, `kind` says what to look for: "text"; "classes", which are one column of
    recurring values or all those of yes and no; "number"; or "any" of the columns that are left,
    in order, if there is one for each role. Without a kind, contents settle nothing.
    """

    name: str  # also that of the setting that chooses it
    flag: str  # which gives that setting, up to its value
    names: Sequence[Names] = ()  # the usual ones; an earlier group outranks the later
    kind: Literal["text", "classes", "number", "any"] | None = None
    count: int | None = 1  # how many columns to look for; None is all that fit
    required: bool = True
    pairs: Sequence[tuple[str, str]] = ()  # usual names that play it together, and outrank others
    hints: Names = ()  # names that show a header, but not which column this is
    classes: Collection[str] = ()  # values that a model knows, which give their column away
    noun: str = ""  # for messages, if not the name
    advice: str = ""  # another way out, for messages


def header_names(
    roles: Sequence[Role],
    chosen: Mapping[str, Any],
    remembered: Mapping[str, Any] | None = None,
) -> HeaderNames:
    """The names to expect in the header of a table for these roles."""
    usual = [name for role in roles for name in chain(*role.names, *role.pairs)]
    usual += [name for role in roles for name in _listed(remembered or {}, role)]
    given = [name for role in roles for name in _listed(chosen, role)]
    return HeaderNames(usual, given, [name for role in roles for name in role.hints])


def resolve(
    table: Dataset,
    roles: Sequence[Role],
    chosen: Mapping[str, Any],
    remembered: Mapping[str, Any] | None = None,
    taken: Collection[str] = (),
) -> dict[str, Names]:
    """The columns of each role, or a ValueError that says how to choose them.

    The user's choice comes first; for an optional role that may be (), as opposed to None. Then,
    among the columns that are not `taken`, come those that a model has `remembered`, usual names,
    known classes and the kind. Every role is tried by one of these before any by the next.
    """
    found = _chosen_columns(table, roles, chosen)
    doubts: dict[str, list[Names]] = {}

    def open_roles() -> list[Role]:
        return [role for role in roles if role.name not in found]

    def free_columns() -> list[str]:
        used = {*taken, *chain(*found.values())}
        return [name for name in table.names if name not in used]

    def by_memory(table: Dataset, role: Role, free: list[str]) -> list[Names]:
        return _by_memory(table, _listed(remembered or {}, role), free)

    for options_of in (by_memory, _by_name, _by_classes, _by_kind):
        for role in open_roles():
            options = options_of(table, role, free_columns())
            if role.name in doubts:  # weaker evidence may only choose among what stronger left
                left = set(chain(*doubts[role.name]))
                options = [option for option in options if left.intersection(option)]
            if len(options) == 1:
                found[role.name] = options[0]
            elif options:
                doubts[role.name] = options

    rest, free = open_roles(), free_columns()
    if len(rest) == len(free) and all(role.kind == "any" for role in rest):
        found |= {role.name: (name,) for role, name in zip(rest, free, strict=True)}
    for role in open_roles():
        if role.required:
            raise _undecided(table, role, doubts.get(role.name, []))
    return {role.name: found.get(role.name, ()) for role in roles}


def worded_columns(table: Dataset, names: Sequence[str]) -> list[Column]:
    """Those that could be text, since they hold words and are not named as bookkeeping is."""
    return [x for x in _meaningful(table, names) if x.type not in ("number", "date")]


def holds(column: Column, classes: Collection[str]) -> bool:
    return sum(cell in classes for cell in column.sample) > len(column.sample) / 2


def as_answer(value: Any) -> bool | None:
    """Yes or no, in any usual spelling."""
    return _ANSWERS.get(as_text(value).strip().lower())


def are_flags(values: Sequence[Any]) -> bool:
    """Whether most values say yes or no."""
    return sum(as_answer(value) is not None for value in values) > len(values) / 2


def _listed(columns: Mapping[str, Any], role: Role) -> Names:
    names = columns.get(role.name) or ()
    return (names,) if isinstance(names, str) else tuple(names)


def _chosen_columns(
    table: Dataset, roles: Sequence[Role], chosen: Mapping[str, Any]
) -> dict[str, Names]:
    found = {
        role.name: tuple(find_column(table, name) for name in _listed(chosen, role))
        for role in roles
        if chosen.get(role.name) or (chosen.get(role.name) == () and not role.required)
    }
    for one, other in combinations([x for x in roles if x.required and x.name in found], 2):
        for name in set(found[one.name]).intersection(found[other.name]):
            raise ValueError(
                f"{file_of(table)}: {name!r} cannot be both {one.noun or one.name} and "
                f"{other.noun or other.name}"
            )
    return found


# Each of these gives a role's options among the free columns. Just one option settles it.


def _by_memory(table: Dataset, names: Names, free: list[str]) -> list[Names]:
    """Numbers are places, which mean nothing under a header."""
    if has_header(table) and any(map(str.isdecimal, names)):
        return []
    found = _matching(table, names, free)
    return [found] if names and len(found) == len(names) else []


def _by_name(table: Dataset, role: Role, free: list[str]) -> list[Names]:
    for pair in role.pairs:
        if len(found := _matching(table, pair, free)) == 2:
            return [found]
    for names in role.names:
        found = _matching(table, names, free)
        if found and role.count is None:
            return [found]
        if len(found) > 1 or len(found) == role.count:
            return [(name,) for name in found]
    return []


def _by_classes(table: Dataset, role: Role, free: list[str]) -> list[Names]:
    columns = _meaningful(table, free) if role.classes and len(table.names) > 1 else []
    return [(column.name,) for column in columns if holds(column, role.classes)]


def _by_kind(table: Dataset, role: Role, free: list[str]) -> list[Names]:
    if role.kind == "text":
        columns = _text_columns(table, free, role.count or 1)
    elif role.kind == "classes":
        columns = _class_columns(table, free)
    elif role.kind == "number":
        columns = [x for name in free if (x := typed(table, name)).type == "number"]
    else:
        return []
    found = tuple(column.name for column in columns)
    if len(found) < (role.count or 1):
        return []
    flags = role.kind == "classes" and has_header(table) and all(are_flags(table[x]) for x in found)
    return [found] if flags or role.count in (None, len(found)) else [(name,) for name in found]


def _matching(table: Dataset, names: Sequence[str], free: Collection[str]) -> Names:
    return tuple(x for name in names for x in matching_columns(table, name) if x in free)


def _meaningful(table: Dataset, names: Sequence[str]) -> list[Column]:
    """The columns that are not empty, and not named as identifiers or dates are."""
    return [
        column
        for name in names
        if plain_name(name) not in _BOOKKEEPING
        and not name.endswith(("_id", " id", "Id", "ID"))
        and (column := typed(table, name)).type != "empty"
    ]


def _text_columns(table: Dataset, free: list[str], count: int) -> list[Column]:
    found = worded_columns(table, free)
    if len(found) > count:
        found = [column for column in found if column.type != "category"] or found
    if len(found) > count:
        found = [column for column in found if has_phrases(column.sample)] or found
    return found


def _class_columns(table: Dataset, free: list[str]) -> list[Column]:
    """The only column that is left needs only not to be one of identifiers."""
    found = _meaningful(table, free)
    if len(found) == 1:
        return [] if len(set(found[0].sample)) == len(found[0].sample) > 10 else found
    return list(filter(_are_classes, found))


def _are_classes(column: Column) -> bool:
    """Classes may be numbers, but long ones are dates."""
    cells = column.sample
    dates = sum(len(cell) >= 8 and is_figure(cell) for cell in cells) > len(cells) / 2
    return column.is_filled and not dates and (len(set(cells)) <= 2 or not varies(cells))


def _undecided(table: Dataset, role: Role, options: Sequence[Names]) -> ValueError:
    noun, candidates = role.noun or role.name, " or ".join(map(repr, chain(*options)))
    if (role.count or 1) > 1:
        doubt = f"expected {role.count} {noun} columns"
    else:
        doubt = f"the {noun} column {f'could be {candidates}' if options else 'is not evident'}"
    advice = f"; or {role.advice}" if role.advice else ""
    return ValueError(
        f"{file_of(table)}: {doubt}; choose with {role.flag}COLUMN ({list_columns(table)}){advice}"
    )
