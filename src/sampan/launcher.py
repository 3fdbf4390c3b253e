"""What a launcher, such as `mpiexec` or `srun`, tells a process through its environment."""

from __future__ import annotations

import os
from typing import NamedTuple

# The innermost launcher comes first: an `mpiexec` within a Slurm job passes Slurm's variables on.
# A batch script has SLURM_PROCID and SLURM_NTASKS too, but only `srun` sets the size of a step.
LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class LaunchInfo(NamedTuple):
    """This process's place among the tasks that a launcher started."""

    rank: int
    size: int
    local_rank: int  # among the tasks on this machine


def launch_info() -> LaunchInfo | None:
    """None unless this process is one of several tasks."""
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0):  # typed into the shell of `srun --pty`
        return None
    for rank, size, local_rank in LAUNCHER_VARIABLES:
        if rank in os.environ and size in os.environ:
            # `srun --mpi=pmi2` sets the first two of MPICH's, and the last of its own.
            local = os.environ.get(local_rank) or os.environ.get("SLURM_LOCALID") or "0"
            found = LaunchInfo(int(os.environ[rank]), int(os.environ[size]), int(local))
            return found if found.size > 1 else None
    return None
