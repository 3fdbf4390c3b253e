"""How a process joins the job that a launcher started."""

from __future__ import annotations

import functools
import os

from sampan.distributed import waiting
from sampan.distributed.environment import seat
from sampan.distributed.group import Group


@functools.cache
def world() -> Group:
    """All ranks of the job. Outside a launcher it is this process alone, and MPI is not loaded."""
    if seat() is None:
        return Group()
    from mpi4py import MPI

    group = Group(MPI.COMM_WORLD)
    waiting.is_crowded = group.machine.size > (os.cpu_count() or 1)
    return group
