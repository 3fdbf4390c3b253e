"""Running the files that the user names, and telling which of their lines failed."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PREFIX = "sampan_user_"  # of their modules' names, which then hide no other module


def run_file(file: str) -> types.ModuleType:
    """It can import the files beside it."""
    path = Path(os.path.expanduser(file))
    source = path.read_bytes()
    if b"\0" in source:
        raise ValueError(f"{path} is not Python source in UTF-8")
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    module = types.ModuleType(_PREFIX + path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def load(named: str, setting: str) -> Any:
    """Run FILE, and return its NAME, for "FILE:NAME"."""
    file, _, name = named.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"{setting} must have the form FILE.py:NAME, not {named!r}")
    module = run_file(file)
    if not hasattr(module, name):
        own = [
            x for x, y in vars(module).items() if getattr(y, "__module__", "") == module.__name__
        ]
        raise ValueError(
            f"{module.__file__} has no {name!r}; it defines: {', '.join(own) or 'nothing'}"
        )
    return getattr(module, name)


def call(function: Callable[..., Any], setting: str, given: Mapping[str, Any], *first: Any) -> Any:
    """`function(*first, **given)`, where arguments that do not fit are the fault of `setting`."""
    try:
        return function(*first, **given)
    except TypeError as error:
        if _line_of(error):
            raise
        raise ValueError(f"{setting}: {error}") from None


def require_arguments(function: Callable[..., Any], names: list[str], what: str) -> None:
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        raise ValueError(f"{what} is called with ({', '.join(names)}): {error}") from None


@contextmanager
def blamed(index_advice: str = "") -> Iterator[None]:
    """Turn a failure in the user's code into a ValueError that begins with its file and line.

    A bad index is found by a step's program, after their code has returned, and gets the advice.
    """
    try:
        yield
    except SyntaxError as error:
        raise ValueError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        cause = error.__cause__ if isinstance(error.__cause__, SystemExit) else error
        told = "; ".join([str(cause), *getattr(cause, "__notes__", ())])
        if line := _line_of(cause):
            raise ValueError(f"{line}: {type(cause).__name__}: {told}") from error
        if isinstance(error, IndexError) and index_advice:
            raise ValueError(f"{told}; {index_advice}") from error
        raise


def _line_of(error: BaseException) -> str | None:
    """The last that it passed in the user's files."""
    lines = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_PREFIX)
    ]
    return lines[-1] if lines else None
