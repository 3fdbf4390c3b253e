"""`sampan run`: a PyTorch program, on Sampan. This file loads little, so that it starts at once."""

import os
import subprocess
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from sampan.compat.runner import environment


def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="ARGS...", help="The script's own arguments.")
    ] = None,
    is_module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a PyTorch program on Sampan, unchanged."""
    words = [*["-m"] * is_module, script, *(arguments or ())]
    raise Exit(subprocess.call([sys.executable, *words], env=environment()))


def become_python(words: list[str]) -> None:
    """Signals, streams and the exit status are then the program's own."""
    os.execve(sys.executable, [sys.executable, *words], environment())
