"""Commands that run as several ranks: starting them, and speaking with one voice."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from sampan.distributed import rendezvous
from sampan.distributed.launch import is_launched, launch
from sampan.launcher import launch_info
from sampan.tasks import distribution
from sampan.tasks.job import Job, Launching

_SHARED_COMMANDS = ("train", "evaluate")


@contextlib.contextmanager
def one_voice(command: str) -> Iterator[None]:
    """Join the job, if there is one, before anything can go wrong. Only rank 0 then prints."""
    with contextlib.ExitStack() as stack:
        if command in _SHARED_COMMANDS and rendezvous.world().rank:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            warnings.simplefilter("ignore")
        yield


def launch_if_asked(job: Job, words: list[str]) -> int | None:
    """Run the command `words` as ranks and return its status, unless this process should train."""
    asked = job.launching()
    servers = _count_servers(job)
    ranks = (asked.workers or 1) + servers
    place = launch_info()
    if place or ranks > 1 or asked.max_restarts:
        _require_files([*job.data, *job.valid])
    if rendezvous.watchdog and asked.hang_timeout:
        rendezvous.watchdog.timeout = asked.hang_timeout
    if is_launched():
        return None
    if place:
        has_pservers = rendezvous.world().size < place.size
        _check_against_launcher(asked, 0 if has_pservers else servers)
        return None
    if ranks == 1 and not asked.max_restarts:
        return None
    sampan = [sys.executable, "-P", "-m", "sampan"]
    again = [*sampan, words[0], "--resume", *words[1:]]
    return launch([*sampan, *words], ranks, asked.max_restarts, again)


def _count_servers(job: Job) -> int:
    given = {name: x for name, x in job.settings.items() if name in distribution.NAMES}
    settings = distribution.Distribution.parse(given)
    return (settings.servers or 1) if settings.strategy == "parameter-server" else 0


def _require_files(paths: list[Path]) -> None:
    for path in paths:
        if str(path) == "-" or path.is_fifo():
            raise ValueError(
                f"{path} can be read only once, but each rank and each restart reads all of the "
                "data; save it to a file"
            )


def _check_against_launcher(asked: Launching, servers: int) -> None:
    size = rendezvous.world().size
    if asked.workers and asked.workers + servers != size:
        wanted = f"--workers {asked.workers}" + (f" with servers={servers}" if servers else "")
        raise ValueError(
            f"{wanted} makes {asked.workers + servers} ranks, but the launcher started {size}; "
            "leave --workers out"
        )
    if asked.max_restarts:
        warnings.warn(
            "max_restarts cannot restart another launcher's job; run that again with --resume",
            stacklevel=2,
        )
