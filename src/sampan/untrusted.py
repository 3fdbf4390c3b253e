"""Files and names from outside: how a message speaks of them, and where a path may point."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_MOST_CHOICES = 100  # that a message lists

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlevel, _brief.maxlist, _brief.maxtuple = 2, 8, 8


class TypedError(ValueError):
    """A fault that callers tell apart by its class, which it keeps when it is `placed`."""


def quoted(value: object) -> str:
    """Something from a file, short and safe for a terminal."""
    return _brief.repr(value).replace("\n", " ")


def escaped(text: str) -> str:
    """One line, with what a terminal would obey spelt as escapes."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def hint(wrong: object, choices: Iterable[str]) -> str:
    """The end of a message about a name that is not among `choices`."""
    names = list(choices)
    folded = {name.casefold(): name for name in names}
    if close := difflib.get_close_matches(str(wrong).casefold(), folded, n=1):
        return f"; did you mean {folded[close[0]]!r}?"
    shown = [name if name.isprintable() else repr(name) for name in names]  # for a terminal
    return f"; choose from {', '.join(shown)}" if 0 < len(names) <= _MOST_CHOICES else ""


def placed(place: object, error: Exception) -> ValueError:
    """`error` as a ValueError, with its place in front."""
    kind = type(error) if isinstance(error, TypedError) else ValueError
    return kind(f"{place}: {error}")


@contextmanager
def within(place: object) -> Iterator[None]:
    """Says where any ValueError arose."""
    try:
        yield
    except ValueError as error:
        raise placed(place, error) from error.__cause__


def require_size(path: Path, limit: int, advice: str = "") -> None:
    if (size := path.stat().st_size) > limit:
        fault = f"{path} has {size:,} bytes, and such a file may have {limit:,}"
        raise ValueError(f"{fault}; {advice}" if advice else fault)


def resolved_inside(folder: Path, path: Path) -> Path | None:
    """Where `path` leads once its links are followed, or None if that is outside `folder`."""
    target = path.resolve()
    return target if target.is_relative_to(folder.resolve()) else None
