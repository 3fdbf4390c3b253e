"""Starting a PyTorch program's workers, as `torchrun` and `torch.multiprocessing` do."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import multiprocessing.spawn
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sampan.distributed import launch, rendezvous
from sampan.launcher import LaunchInfo

__all__ = ["ProcessExitedException", "set_sharing_strategy", "spawn"]

_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def torchrun_variables(worker: LaunchInfo) -> dict[str, str]:
    """Machines are taken to have equally many workers, in order. Nothing listens at the address."""
    rank, size, local_rank = worker
    machines = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    local_size = int(next(filter(None, map(os.getenv, _LOCAL_SIZES)), max(1, size // machines)))
    variables = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], size),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": rank // local_size,
        "GROUP_WORLD_SIZE": -(-size // local_size),
        "ROLE_NAME": "default",
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT", 29500),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}


class ProcessExitedException(Exception):
    """A worker of `spawn` has failed, and has printed why."""


def set_sharing_strategy(new_strategy: str) -> None:
    """It changes nothing, since tensors go to other processes as copies."""


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn(rank, *args)` in new processes, and wait. One that fails ends the others.

    They are ranks of an MPI job, and so can call `init_process_group`, unless MPI is missing or
    `args` holds what only Python's own child processes can be given, such as a queue.
    """
    if not join:
        raise NotImplementedError("spawn: Sampan's has no join=False; start Process objects")
    try:
        is_job = nprocs > 1 and start_method == "spawn" and bool(launch.mpiexec_path())
        call = pickle.dumps((fn, args)) if is_job else None
    except (ImportError, RuntimeError, TypeError, pickle.PicklingError):
        call = None
    if call:
        status = _run_job(call, nprocs)
    else:
        context: Any = multiprocessing.get_context(start_method)
        calls = [(rank, *args) for rank in range(nprocs)]
        status = _run_all([context.Process(target=fn, args=x, daemon=daemon) for x in calls])
    if status:
        raise ProcessExitedException(f"spawn: a worker ended with the status {status}")


def _run_job(call: bytes, size: int) -> int:
    # What lets a child of `multiprocessing` find the functions of the main module
    preparation = multiprocessing.spawn.get_preparation_data("SpawnProcess")
    del preparation["authkey"]
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "call")).write_bytes(pickle.dumps((preparation, call)))
        code = f"from {__name__} import _work; _work({str(path)!r})"
        return launch.launch([sys.executable, "-c", code], size, 0, ())


def _work(path: str) -> None:
    rank = rendezvous.world().rank
    preparation, call = pickle.loads(Path(path).read_bytes())
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # so a main module that would spawn again is refused
    multiprocessing.spawn.prepare(preparation)
    del process._inheriting
    fn, args = pickle.loads(call)
    fn(rank, *args)


def _run_all(processes: Sequence[multiprocessing.Process]) -> int:
    """The status of the first that fails, or else 0."""
    running = {}
    try:
        for process in processes:
            process.start()
            running[process.sentinel] = process
        while running:
            for sentinel in multiprocessing.connection.wait(running):
                process = running.pop(sentinel)  # type: ignore[arg-type]
                process.join()
                if process.exitcode:
                    return process.exitcode
    finally:
        for process in running.values():
            process.terminate()
            process.join()
    return 0
