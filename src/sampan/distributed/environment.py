"""What a launcher tells a process through its environment."""

from __future__ import annotations

import os
from typing import NamedTuple

# The innermost launcher comes first: an `mpiexec` within a Slurm job passes Slurm's variables on.
# A batch script has SLURM_PROCID and SLURM_NTASKS too, but only `srun` sets the size of a step.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Seat(NamedTuple):
    """This process's place among the tasks that a launcher started."""

    rank: int
    size: int
    variable: str  # the one that gave the size


def seat() -> Seat | None:
    """None unless this process is one of several tasks."""
    for rank, size in _VARIABLES:
        if rank in os.environ and size in os.environ:
            found = Seat(int(os.environ[rank]), int(os.environ[size]), size)
            return found if found.size > 1 else None
    return None
