"""The processor, and how many of its threads this process may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 256  # as in runtime.c


def default_threads() -> int:
    """`SAMPAN_NUM_THREADS`, or else the usable cores."""
    chosen = os.environ.get("SAMPAN_NUM_THREADS")
    if not chosen:
        return min(usable_cores(), MAX_THREADS)
    if not chosen.isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
        raise ValueError(f"SAMPAN_NUM_THREADS must be from 1 to {MAX_THREADS}, not {chosen!r}")
    return int(chosen)


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that the process may run on, within its container's CPU quota.

    Two hardware threads of one core share its vector units, so the second would add nothing.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core_of(processor, root) for processor in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    return max(1, min([cores, *map(math.floor, _quotas(root))]))


def processor_name() -> str:
    """The architecture, after the model where the system tells it."""
    models = re.findall(r"^model name\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return f"{models[0]} ({platform.machine()})" if models else platform.machine()


def _core_of(processor: int, root: Path) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list"
    return _read(siblings) or str(processor)


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in processors, of the process's control groups and of those above them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents)):
            first_version = (
                f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            )
            limit = (_read(folder / "cpu.max") or first_version).split()
            if len(limit) == 2 and limit[0].isdecimal():  # "max" and "-1" mean no limit
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8").strip()
    return ""
