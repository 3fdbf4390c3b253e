"""`sampan run --workers`, `torch.distributed` and `torch.multiprocessing`."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sampan.compat.workers import torchrun_variables
from sampan.launcher import LaunchInfo

PROGRAM = Path(__file__).with_name("workers_program.py")

needs_mpi = pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs the mpi extra")


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: x for key, item in items for name, x in leaves(item, f"{path}/{key}").items()}


def seen_in(folder):
    return leaves([json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))])


@needs_mpi
def test_workers_see_what_pytorchs_see(sampan_run, tmp_path, torch):
    (theirs := tmp_path / "theirs").mkdir()
    shared = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, PROGRAM, theirs]
    workers = [subprocess.Popen(command, env=shared | {"RANK": x, "LOCAL_RANK": x}) for x in "01"]
    try:
        job = sampan_run(PROGRAM.read_text(), str(tmp_path), options=["--workers", "2"])
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert job.returncode == 0, job.stderr
    assert seen_in(tmp_path) == pytest.approx(seen_in(theirs), abs=2e-5)


@needs_mpi
def test_a_worker_that_fails_ends_the_job(sampan_run):
    job = sampan_run(
        """
        import torch
        import torch.distributed as dist
        print("started")
        dist.init_process_group("nccl")
        layers = torch.nn.Sequential(torch.nn.Linear(1, 1))
        layers[0].spare = torch.nn.Parameter(torch.ones(1))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        if dist.get_rank():
            model(torch.ones(1, 1)).sum().backward()
        dist.barrier()
        """,
        options=["--workers", "2"],
    )
    assert (job.returncode != 0, job.stdout.count("started")) == (True, 2)
    assert "rank 1" in job.stderr
    assert "0.spare got no gradient" in job.stderr


@needs_mpi
def test_spawned_workers_form_a_group_or_share_a_queue(sampan_run):
    job = sampan_run(
        """
        import torch
        import torch.distributed as dist
        import torch.multiprocessing as mp

        def add(rank, x):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.all_reduce(x := x + rank)
            if rank == 0:
                print(x.item())

        def refused(rank, queue):
            try:
                dist.init_process_group("gloo", rank=rank, world_size=2)
            except RuntimeError as error:
                queue.put(str(error))

        if __name__ == "__main__":
            mp.spawn(add, (torch.tensor(10),), nprocs=2)
            mp.spawn(refused, (queue := mp.get_context("spawn").SimpleQueue(),), nprocs=2)
            print(queue.get())
        """
    )
    assert job.stdout.startswith("21\n"), job.stderr
    assert "sampan run --workers 2" in job.stdout


def test_a_task_of_srun_gets_its_place_among_the_machines(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "3")
    variables = torchrun_variables(LaunchInfo(rank=9, size=12, local_rank=1))
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
    assert [variables[name] for name in names] == ["9", "12", "1", "4", "2"]
