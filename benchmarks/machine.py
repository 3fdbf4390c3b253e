"""What the benchmark needs from the operating system: cores, memory and a level environment."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_UNSET = (
    "OPENBLAS_CORETYPE",  # this and the next slow NumPy
    "OPENBLAS_L2_SIZE",
    "PYTHONDONTWRITEBYTECODE",  # a source checkout would be compiled again at every import
    "MKL_NUM_THREADS",  # would override OMP_NUM_THREADS
)
_THREAD_COUNTS = ("SAMPAN_NUM_THREADS", "OMP_NUM_THREADS", "POCL_MAX_PTHREAD_COUNT")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_GLANCE_SECONDS = 0.03  # a few ticks of the coarsest clock that counts processor time
_MAX_GLANCES = 20

NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"


def cores() -> int:
    """How many this process and its children may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def confine(count: int) -> None:
    """Keep this process and its children to `count` cores: JAX has no setting for its threads."""
    if not hasattr(os, "sched_setaffinity"):
        raise ValueError("this system cannot confine a process to some of its cores")
    if count > cores():
        raise ValueError(f"{count} cores were asked for, but only {cores()} are usable")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def has_bfloat16() -> bool:
    """Whether the processor has instructions for bfloat16 products, as the C compiler finds."""
    macros = subprocess.check_output(["cc", NATIVE, "-dM", "-E", "-xc", os.devnull], text=True)
    return any(name in macros for name in ("__AVX512BF16__", "__AMX_BF16__", "__ARM_FEATURE_BF16"))


def environment(threads: int | None = None) -> dict[str, str]:
    """The variables for a measured process, which by default has a thread for each core."""
    kept = {name: value for name, value in os.environ.items() if name not in _UNSET}
    if kept.get("PYTHONPATH"):  # which must mean the same in another working directory
        paths = kept["PYTHONPATH"].split(os.pathsep)
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    counts = dict.fromkeys(_THREAD_COUNTS, str(threads or cores()))
    # Only glibc's main arena can keep the large blocks that JAX's threads allocate and free.
    return kept | counts | {"MALLOC_ARENA_MAX": "1"}


def run_cold(module: str, *arguments: str) -> str:
    """What a module prints, in a fresh process that must build every kernel anew."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", module, *arguments]
        variables = environment() | {"SAMPAN_CACHE_DIR": cache}
        return subprocess.check_output(command, env=variables, text=True)


def wait_until_idle() -> None:
    """Until this process's threads sleep. They spin first: those of Intel's OpenMP for 0.2 s."""
    for _ in range(_MAX_GLANCES):
        start = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - start < _GLANCE_SECONDS / 10:
            return


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system, as a tuned allocator would.

    Otherwise PyTorch and JAX each fault in 15,000 pages a step on word-lstm, which is over a
    quarter of their processor time. Keeping the memory raises their peak by a tenth or more.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_MAX, 0)


def peak_memory() -> int:
    """The most bytes that this process has had resident, leaving out compilers that it started."""
    if sys.platform == "linux":  # where ru_maxrss begins at the parent's level, even after exec
        [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(kibibytes) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS
