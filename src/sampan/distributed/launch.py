"""Starting a job's ranks on this machine, and starting them again after a mishap."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

from sampan.backends.cpu.processors import usable_cores
from sampan.distributed.watchdog import Sentinel, is_worth_a_restart
from sampan.extras import install_advice
from sampan.launcher import LAUNCHER_VARIABLES

# The launcher's standard output and error, as descriptors that the ranks inherit. Writing to them
# keeps the terminal's progress bar, and leaves mpiexec's own banners out of the results.
_STREAMS = "SAMPAN_LAUNCHER_STREAMS"
_ON_THIS_MACHINE = ("-launcher", "fork", "-hosts", "localhost")  # even inside a Slurm allocation


def is_launched() -> bool:
    """Whether `launch` started this process."""
    return _STREAMS in os.environ


def take_streams() -> None:
    """In a process that `launch` started, write to the launcher's streams from now on."""
    for own, inherited in enumerate(os.environ.get(_STREAMS, "").split(), start=1):
        # mpiexec would take the closing of its pipes, by `exec` too, for the rank's end.
        os.set_inheritable(os.dup(own), True)
        os.dup2(int(inherited), own)
        os.environ[_STREAMS] = ""


def launch(command: Sequence[str], ranks: int, restarts: int, again: Sequence[str]) -> int:
    """Run `command` as a job, and after each mishap `again`. Returns the last exit status."""
    prefix = [mpiexec_path(), *_ON_THIS_MACHINE, "-n", str(ranks)] if ranks > 1 else []
    with _Relay() as relay:
        status = _run([*prefix, *command], ranks, relay)
        for restart in range(1, restarts + 1):
            if relay.received or not is_worth_a_restart(status):
                break
            print(f"sampan: restart {restart} of {restarts}", file=sys.stderr, flush=True)
            status = _run([*prefix, *again], ranks, relay)
    return 128 + relay.received if relay.received and status else status


class _Relay(contextlib.ExitStack):
    """Passes signals on to the job, which has a session of its own so that it gets each once."""

    def __init__(self) -> None:
        super().__init__()
        self.job: subprocess.Popen[bytes] | None = None
        self.received = 0
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:
                self.callback(signal.signal, number, signal.signal(number, self._pass_on))

    def _pass_on(self, number: int, frame: object) -> None:
        """A second Ctrl-C makes mpiexec kill the ranks. Any other repeat would spoil their save."""
        if self.job and (number == signal.SIGINT or not self.received):
            self.job.send_signal(number if number == signal.SIGINT else signal.SIGTERM)
        self.received = number


def _run(command: Sequence[str], ranks: int, relay: _Relay) -> int:
    with _copies_of_streams() as streams:
        job = relay.job = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if ranks > 1 else None,
            env=_environment(ranks) | {_STREAMS: " ".join(map(str, streams))},
            pass_fds=streams,
            start_new_session=True,
        )
    if relay.received:  # while the job was being started
        job.terminate()
    sentinel = Sentinel('kill "$1"', str(job.pid), detached=True)  # leave no orphans
    status = job.wait()
    sentinel.dismiss()
    if status < 0 and not relay.received:
        print(f"sampan: the job was killed by {signal.Signals(-status).name}", file=sys.stderr)
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _copies_of_streams() -> Iterator[list[int]]:
    copies = [os.dup(1), os.dup(2)] if os.name == "posix" else []
    try:
        yield copies
    finally:
        for copy in copies:
            os.close(copy)


def _environment(ranks: int) -> dict[str, str]:
    """NumPy's BLAS reads its share of the cores before a rank can work that out."""
    share = os.environ.get("SAMPAN_NUM_THREADS") or str(max(1, usable_cores() // ranks))
    defaults = {"OMP_NUM_THREADS": share, "UCX_TLS": "self,sm"}  # shared memory, and no network
    outer = {name for names in LAUNCHER_VARIABLES for name in names}
    return defaults | {name: value for name, value in os.environ.items() if name not in outer}


def mpiexec_path() -> str:
    """The mpich wheel's, since any other on the PATH may belong to another library."""
    from importlib import metadata  # it would add 30 ms to every import of the Trainer

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or ():
            if file.name == "mpiexec" and importlib.util.find_spec("mpi4py"):
                return str(file.locate())
    raise ImportError(
        f"starting several ranks needs MPI; use your own mpiexec, or {install_advice('mpi')}"
    )
