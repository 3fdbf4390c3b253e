"""The `sampan` command. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

import typer

from sampan.backends.interface import DeviceError
from sampan.cli.commands import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can mend is told in one line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            words = arguments or ["--help"]
            return app(words, prog_name="sampan", standalone_mode=False, obj=words) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}")
    except (ValueError, FloatingPointError, ImportError, DeviceError) as error:
        return _fail(str(error))


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    """In one line, without the source that Python would quote."""
    print("sampan: warning:", message, file=sys.stderr)


def _fail(message: str, status: int = 1) -> int:
    print("sampan:", *(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
