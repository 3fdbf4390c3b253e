"""The `sampan` command. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

import typer

from sampan.backends.interface import DeviceError
from sampan.cli.commands import app
from sampan.cli.ranks import one_voice
from sampan.distributed import joining
from sampan.distributed.failures import Failure, status_for
from sampan.distributed.launch import is_launched

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can mend is told in one line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            words = arguments or ["--help"]
            with one_voice(words[0]):
                return app(words, prog_name="sampan", standalone_mode=False, obj=words) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _fail(message, _status(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}", _status(error))
    except (ValueError, FloatingPointError, ImportError, DeviceError) as error:
        return _fail(str(error), _status(error))


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    """In one line, without the source that Python would quote."""
    print("sampan: warning:", message, file=sys.stderr)


def _status(error: Exception) -> int:
    """In a job, it tells the launcher whether a restart could help."""
    return status_for(error) if joining.watchdog or is_launched() else 1


def _fail(message: str, status: int) -> int:
    line = " ".join(part.strip() for part in message.splitlines())
    if joining.watchdog:
        joining.watchdog.fail(Failure(line, status=status))
    print("sampan:", line, file=sys.stderr)
    return status
