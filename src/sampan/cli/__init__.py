"""The `sampan` command. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence

import typer

from sampan.backends.interface import DeviceError
from sampan.cli.run import become_python
from sampan.distributed import rendezvous
from sampan.distributed.launch import is_launched
from sampan.distributed.watchdog import MISTAKE, Failure, status_for

__all__ = ["main"]

# What a shell reports of a program that the signal ended
_INTERRUPTED = 128 + signal.SIGINT
_READER_LEFT = 128 + 13  # SIGPIPE, which Windows lacks
_SHARED_COMMANDS = ("train", "evaluate")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can mend is told in one line."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    is_plain_run = words[0] == "run" and words[1:] and (words[1] == "-m" or words[1][:1] != "-")
    if is_plain_run and arguments is None and os.name == "posix":
        become_python(words[1:])
    try:
        with warnings.catch_warnings(), _results():
            warnings.showwarning = _warn
            with _one_voice(words[0]):
                _run(words)
    except typer.Exit as ending:
        return ending.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _READER_LEFT
    except typer.TyperException as error:
        return _fail(_misuse(error), error.exit_code)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _fail(message, _status(error))
    except MemoryError as error:
        cause = str(error) or "the system refused more"
        advice = "" if ";" in cause else "; use a smaller batch or network, or less data"
        return _fail(f"out of memory: {cause}{advice}", _status(error))
    except (ValueError, FloatingPointError, ImportError, DeviceError) as error:
        return _fail(str(error), _status(error))
    return 0


def _run(words: list[str]) -> None:
    """Not by calling `app`, which would replace `sys.excepthook`, and exit at a closed pipe."""
    from sampan.cli.commands import app  # which loads the tasks, and `sampan run` needs none

    command = typer.main.get_command(app)
    with command.make_context("sampan", list(words), obj=words) as context:
        command.invoke(context)


@contextlib.contextmanager
def _one_voice(command: str) -> Iterator[None]:
    """Join the job, if there is one, before anything can go wrong. Only rank 0 then prints."""
    with contextlib.ExitStack() as stack:
        if command in _SHARED_COMMANDS and rendezvous.world().rank:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _results() -> Iterator[None]:
    """A file or a pipe gets UTF-8, and a terminal gets escapes for what it cannot show.

    All is written by the end of the block, so that a failure to write is raised in it.
    """
    stream = sys.stdout
    if not isinstance(stream, io.TextIOWrapper):
        yield
        return
    stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        _flush(stream)


def _flush(stream: io.TextIOWrapper) -> None:
    try:
        stream.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # or Python would try again as it exits
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OSError(error.errno, error.strerror, "standard output") from None


def _misuse(error: typer.TyperException) -> str:
    """The parser says what is wrong with a command line, but not what would be right."""
    message, context = error.format_message(), getattr(error, "ctx", None)
    if isinstance(error, typer.BadParameter) and error.param is None:  # a command's own refusal
        return message
    return f"{message.rstrip('.')}; see {context.command_path if context else 'sampan'} --help"


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    """In one line, without the source that Python would quote."""
    print("sampan: warning:", message, file=sys.stderr)


def _status(error: Exception) -> int:
    """In a job, it tells the launcher whether a restart could help."""
    return status_for(error) if rendezvous.watchdog or is_launched() else MISTAKE


def _fail(message: str, status: int) -> int:
    line = " ".join(part.strip() for part in message.splitlines())
    if rendezvous.watchdog:
        rendezvous.watchdog.fail(Failure(line, status=status))
    print("sampan:", line, file=sys.stderr)
    return status
