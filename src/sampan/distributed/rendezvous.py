"""How a process joins the job that a launcher started."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import socket
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NoReturn

from sampan.backends.cpu.processors import MAX_THREADS, usable_cores
from sampan.core.device import get_num_threads, set_num_threads
from sampan.distributed import polling
from sampan.distributed.group import Group, Link, send
from sampan.distributed.launch import is_launched, take_streams
from sampan.distributed.watchdog import MISTAKE, Failure, Sentinel, Watchdog
from sampan.extras import install_advice
from sampan.launcher import LaunchInfo, launch_info

_USUAL_TIMEOUT = 300.0  # seconds without progress that make a hang
_SLOWEST_START = 30.0  # seconds that ranks get to join, however short the timeout
SHORTEST_TIMEOUT = 2  # a few of the watchdog's ticks

watchdog: Watchdog | None = None  # this process's, once it has joined a job
pserver_link: Link | None = None  # the program's ranks and then any that run `sampan pserver`
_is_server = False

_PSERVER_USAGE = (
    "pserver is one part of a job, as in: mpiexec -n 4 python train.py : -n 2 sampan pserver"
)
_USE_THE_SITES_MPI = (
    "to use the site's MPI, load its module and run: pip uninstall mpich (or set MPI4PY_LIBMPI to "
    "its libmpi.so); with srun, also give the --mpi=pmix or --mpi=pmi2 that it was built for"
)


@functools.cache
def world() -> Group:
    """All ranks of the job. Outside a launcher it is this process alone, and MPI is not loaded.

    The first call joins the job, and waits for all ranks to do so. From then on an uncaught error,
    a hang or a death in one rank ends them all. Ranks that run `sampan pserver` are left out.
    """
    launch = launch_info()
    if launch is None:
        return Group()
    take_streams()
    timeout = _hang_timeout()
    with _deadline(launch, max(timeout, _SLOWEST_START)):
        mpi = _start_mpi(launch)
    sentinel = _message_on_death(
        f"{_prefix(launch)} died without an error; it crashed or was killed, perhaps for want of "
        "memory"
    )
    group = Group(mpi.COMM_WORLD)
    _divide_cores(group.machine)
    global watchdog
    watchdog = Watchdog(group, sentinel, timeout, _is_server)
    if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
        watchdog.start()
    else:
        message = (
            "this MPI does not allow threads (MPI_THREAD_MULTIPLE), so hangs will not be found"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    _report_the_end_to(watchdog)
    if any(are_servers := group.gather_values(_is_server)):
        return _set_servers_apart(group, are_servers)
    return group


def join_as_server() -> Link:
    """Join the job as a rank that only ever serves parameters, and runs none of its program."""
    global _is_server
    _is_server = True
    world()
    if pserver_link is None:
        raise ValueError(_PSERVER_USAGE)
    return pserver_link


def join_on_error() -> None:
    """Make a rank that fails before it has joined do so, in order to end the job.

    MPICH's launcher overlooks such a rank's exit, and would leave the others waiting for it.
    """
    process, usual_hook = os.getpid(), sys.excepthook

    def on_error(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if os.getpid() == process and isinstance(error, Exception) and _link_to_launcher():
            with contextlib.suppress(ImportError, ValueError, SystemExit):
                world()
            if watchdog:
                watchdog.fail(Failure.of(error))
        usual_hook(kind, error, traceback)

    sys.excepthook = on_error


def join_if_launched() -> None:
    """Join now, if `launch` started this very process. Then even an early exit ends the job."""
    if is_launched() and _link_to_launcher():
        world()


def _link_to_launcher() -> list[int]:
    """MPICH's socket, if this is the process that was given it rather than a child."""
    with contextlib.suppress(KeyError, OSError):
        link = int(os.environ["PMI_FD"])
        return [link] if stat.S_ISSOCK(os.fstat(link).st_mode) else []
    return []


@contextlib.contextmanager
def _deadline(launch: LaunchInfo, timeout: float) -> Iterator[None]:
    """Starting MPI waits for all ranks with the GIL held, so only faulthandler's timer can run."""
    error = getattr(sys, "last_value", None)  # the one that `join_on_error` came to tell
    sentinel = _message_on_death(
        f"{Failure.of(error).details if error else ''}{_prefix(launch)} could not join the job. "
        f"Either another rank has not come in {timeout:g} s (see SAMPAN_HANG_TIMEOUT), or MPI "
        f"cannot start; {_USE_THE_SITES_MPI}"
    )
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(min(timeout, 1e6), exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            sentinel.dismiss()


def _hang_timeout() -> float:
    text = os.environ.get("SAMPAN_HANG_TIMEOUT") or _USUAL_TIMEOUT
    with contextlib.suppress(ValueError):
        if float(text) >= SHORTEST_TIMEOUT:
            return float(text)
    raise ValueError(
        f"SAMPAN_HANG_TIMEOUT must be {SHORTEST_TIMEOUT} seconds or more, not {text!r}"
    )


def _message_on_death(message: str) -> Sentinel:
    """Printed if this rank dies. Launchers name a process id at best, and not always the right one.

    They kill the other ranks as process groups, sentinels included. MPICH's learns of a death when
    its socket closes, so holding that open lets the message out first.
    """
    return Sentinel('printf "%s\\n" "$1" >&2; sleep 0.2', message, holding=_link_to_launcher())


def _prefix(launch: LaunchInfo) -> str:
    return f"sampan: rank {launch.rank} on {socket.gethostname()}:"


def _start_mpi(launch: LaunchInfo) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # the second, if mpi4py finds no library
        advice = install_advice("mpi")
        _refuse(launch, f"this is one of {launch.size} tasks, and joining them needs MPI; {advice}")
    if (size := MPI.COMM_WORLD.Get_size()) != launch.size:
        library = " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split())
        _refuse(
            launch,
            f"the launcher started {launch.size} tasks, but the MPI library ({library}) counts "
            f"{size}, so they do not belong together; {_USE_THE_SITES_MPI}",
        )
    return MPI


def _refuse(launch: LaunchInfo, reason: str) -> NoReturn:
    """The tasks cannot talk, so the first speaks for all."""
    if launch.rank == 0:
        raise ImportError(reason)
    time.sleep(2)  # or the launcher could kill it before it has
    raise SystemExit(MISTAKE)


def _divide_cores(machine: Group) -> None:
    """Among the ranks that may run on them. A choice of the user's stands."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharers = sum(not own.isdisjoint(other) for other in machine.gather_values(list(own)))
    cores = min(usable_cores(), MAX_THREADS)
    if not os.environ.get("SAMPAN_NUM_THREADS") and get_num_threads() == cores:
        set_num_threads(max(1, cores // sharers))
        os.environ["SAMPAN_NUM_THREADS"] = str(get_num_threads())  # for decoding images
    polling.is_crowded = sharers * get_num_threads() > cores


def _report_the_end_to(watchdog: Watchdog) -> None:
    process, usual_hook = os.getpid(), sys.excepthook

    def on_error(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != process:  # a forked child is no rank
            usual_hook(kind, error, traceback)
        elif not isinstance(error, KeyboardInterrupt):  # then rank 0 may still be saving
            watchdog.fail(Failure.of(error))

    def on_exit() -> None:
        if os.getpid() == process:
            watchdog.finish()

    sys.excepthook = on_error
    atexit.register(on_exit)


def _set_servers_apart(everyone: Group, are_servers: list[bool]) -> Group:
    """The ranks that run the same program as this one, wherever the launcher has put them."""
    global pserver_link
    if all(are_servers):
        raise ValueError(_PSERVER_USAGE)
    is_server = are_servers[everyone.rank]
    link = pserver_link = Link(everyone.communicator.Split(0, int(is_server)))
    if link.rank == 0:
        servers = range(are_servers.count(False), link.size)
        atexit.register(_dismiss_servers, link, servers, os.getpid())
    return link.split(int(is_server))


def _dismiss_servers(link: Link, servers: range, process: int) -> None:
    if os.getpid() == process:  # a forked child is no rank
        send(link, {"kind": "exit"}, *servers)
