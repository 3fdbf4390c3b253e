"""A handle on one contender in a process of its own, which runs `service`."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from benchmarks import machine
from benchmarks.contenders import CONTENDERS

_ROOT = Path(__file__).resolve().parent.parent
_CACHE_FOLDERS = (
    "SAMPAN_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TMPDIR",  # where torch.compile keeps its precompiled headers
    "POCL_CACHE_DIR",
    "CUDA_CACHE_PATH",  # NVIDIA's driver, for OpenCL too
    "XDG_CACHE_HOME",  # PyOpenCL and other OpenCL drivers
)


class WorkerError(Exception):
    """Why a contender has no result, in words fit for the report."""


class Worker:
    """A process that keeps compiled code in `cache` and has `limit` seconds for each request."""

    def __init__(
        self, contender: str, cache: Path, limit: float, threads: int | None = None
    ) -> None:
        if not CONTENDERS[contender].is_installed():
            raise WorkerError("not installed")
        cache.mkdir(parents=True, exist_ok=True)
        places = dict.fromkeys(_CACHE_FOLDERS, str(cache.resolve()))
        places["CACHEDB"] = str(cache.resolve() / "tinygrad.db")
        self._limit = limit
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.service", contender, str(theirs.fileno())],
                cwd=_ROOT,
                env=machine.environment(threads) | places,
                stdout=sys.__stderr__,  # stdout is for the report
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its compilers can be ended with it
            )

    def ask(self, request: str, *arguments: object) -> Any:
        """Call a method of the process's `Service`. A failure ends the process."""
        try:
            self._connection.send((request, arguments))
            if self._connection.poll(self._limit):
                reply = self._connection.recv()
            else:
                reply = WorkerError(f"timed out after {self._limit:g} s")
        except (EOFError, ConnectionError):
            reply = WorkerError(f"failed: its process ended with status {self._process.wait()}")
        if isinstance(reply, WorkerError):
            self.close()
            raise reply
        return reply

    def close(self) -> None:
        if not self._connection.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
