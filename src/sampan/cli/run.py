"""`sampan run`: a PyTorch program, on Sampan. This file loads little, so that it starts at once."""

import os
import subprocess
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from sampan.compat.runner import environment
from sampan.distributed.launch import launch, take_streams
from sampan.launcher import LaunchInfo, launch_info


def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="ARGS...", help="The script's own arguments.")
    ] = None,
    is_module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Start this many, as torchrun does.")
    ] = None,
) -> None:
    """Run a PyTorch program on Sampan, unchanged."""
    words = [*["-m"] * is_module, script, *(arguments or ())]
    worker = launch_info()
    if worker and workers not in (None, worker.size):
        raise ValueError(f"--workers is {workers}, but the launcher started {worker.size}")
    if workers and workers > 1 and not worker:
        raise Exit(launch([sys.executable, "-m", "sampan", "run", *words], workers, 0, ()))
    if worker and os.name == "posix":  # a child would lack its connection to the launcher
        become_python(words)
    worker = worker or (LaunchInfo(0, 1, 0) if workers else None)
    raise Exit(subprocess.call([sys.executable, *words], env=_environment(worker)))


def become_python(words: list[str]) -> None:
    """Signals, streams and the exit status are then the program's own."""
    take_streams()
    os.execve(sys.executable, [sys.executable, *words], _environment(launch_info()))


def _environment(worker: LaunchInfo | None) -> dict[str, str]:
    if worker is None:
        return environment()
    from sampan.compat.workers import torchrun_variables

    return {"PYTHONUNBUFFERED": "1"} | environment() | torchrun_variables(worker)
