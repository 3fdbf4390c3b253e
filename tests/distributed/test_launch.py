"""`sampan train --workers`, and what a process makes of another launcher's variables."""

import importlib.metadata
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import assert_close

import sampan as sp
from sampan.cli import main
from sampan.core import device
from sampan.distributed import polling, rendezvous
from sampan.launcher import LaunchInfo, launch_info

CONFIG = f"""
data = "train.list"
valid = "valid.list"
provider = '{Path(__file__).with_name("misbehaving.py")}:examples'
batch_size = 8
lr = 0.1
network = {{ layers = [{{ name = "out", type = "Linear", inputs = "x", out_features = 2 }}] }}
"""
TRAIN = "train job.toml --out run"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text(CONFIG)
    (tmp_path / "train.list").write_text("job.toml\n")
    (tmp_path / "valid.list").write_text("train.list\n")
    monkeypatch.chdir(tmp_path)
    sp.Device("cpu").describe()  # this process finds its compiler before its ranks are denied one
    monkeypatch.setenv("SAMPAN_CC", "none")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::RuntimeWarning")  # that there is no compiler
    return tmp_path


@pytest.fixture
def sampan(folder, capfd):
    """Runs a command here, and returns its status with the output and errors of all its ranks."""
    return lambda command: (main(shlex.split(command)), *capfd.readouterr())


def weights(run):
    return sp.Snapshot.load(f"{run}/model.safetensors").tensors


@pytest.mark.on_numpy
@pytest.mark.usefixtures("mpiexec")
@pytest.mark.slow
def test_a_job_that_loses_a_rank_restarts_and_ends_as_one_process_does(sampan):
    _, scores, _ = sampan("train job.toml --out alone --epochs 4")
    Path("doomed").touch()
    status, out, err = sampan(f"{TRAIN} --epochs 4 --workers 2 --set max_restarts=2")
    assert (status, out) == (0, scores), err
    for once in ("rank 1 on", "restart 1 of 2", "resuming after step", "epoch 4 ", "saved run"):
        assert err.count(once) == 1, err
    assert_close(weights("run"), weights("alone"))


@pytest.mark.usefixtures("mpiexec")
def test_a_mistake_of_all_ranks_is_told_once_and_not_repeated(sampan):
    assert sampan(f"{TRAIN} --workers 2 --set max_restarts=2 --set max_restart=3") == (
        1,
        "",
        "sampan: there is no setting 'max_restart'; did you mean 'max_restarts'?\n",
    )


@pytest.mark.usefixtures("mpiexec", "folder")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_to_the_launcher_saves_the_run(number):
    words = f"-m sampan {TRAIN} --epochs 100000 --workers 2 --set max_restarts=1".split()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *words], **pipes, process_group=0) as job:
        assert any(line.startswith("epoch 1 ") for line in job.stderr)
        os.killpg(job.pid, number)  # as a terminal does
        out, err = job.communicate()
    assert (job.returncode, out) == (128 + number, "")
    said = [line for line in err.splitlines() if not line.startswith("epoch")]
    assert [line.split()[0] for line in said] == ["interrupted"]
    assert Path(said[0].split()[-1]).is_file()


@pytest.mark.usefixtures("folder")
def test_workers_must_agree_with_another_launcher(launch):
    job = launch(2, "-m", "sampan", *TRAIN.split(), "--workers", 3)
    expected = (
        "sampan: --workers 3 makes 3 ranks, but the launcher started 2; leave --workers out\n"
    )
    assert (job.returncode, job.stdout, job.stderr) == (1, "", expected)


@pytest.mark.usefixtures("mpiexec", "folder")
def test_a_launcher_that_mpi_does_not_know_stops_the_job():
    """Each of its tasks would otherwise train alone, into one directory."""
    variables = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "UCX_TLS": "self,sm"}
    command = [sys.executable, "-m", "sampan", *TRAIN.split()]
    job = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (job.returncode, job.stderr.count("\n")) == (1, 1), job.stderr
    assert "the launcher started 4 tasks, but the MPI library (MPICH" in job.stderr
    assert "to use the site's MPI" in job.stderr
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--workers 3", 3),
        ("--set max_restarts=1", 1),
        ("--set strategy=parameter-server", 2),
        ("--workers 3 --set strategy=parameter-server --set servers=2", 5),
    ],
)
def test_servers_are_ranks_besides_the_workers(sampan, monkeypatch, flags, ranks):
    monkeypatch.setattr("sampan.cli.train.launch", lambda command, count, *_: 100 + count)
    assert sampan(f"{TRAIN} {flags}") == (100 + ranks, "", "")


def test_a_missing_extra_gives_the_command(sampan, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "files", lambda name: importlib.metadata.version("-"))
    status, _, err = sampan(f"{TRAIN} --workers 2")
    assert (status, "install the mpi extra" in err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 0", "workers must be at least 1, not 0"),
        ("--set max_restarts=many", "max_restarts must be a whole number"),
        ("--set hang_timeout=0.5", "hang_timeout must be at least 2"),
        ("--workers 2 --valid -", "- can be read only once"),
    ],
)
def test_bad_settings_start_nothing(sampan, flags, message):
    status, _, err = sampan(f"{TRAIN} {flags}")
    assert (status, message in err, Path("run").exists()) == (1, True, False)


SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", (3, 4, 1)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", (3, 4, 1)),
        (SRUN, (5, 8, 1)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 8, 1)),
        (f"{SRUN} PMI_RANK=20 PMI_SIZE=32 MPI_LOCALRANKID=0", (20, 32, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", None),  # a batch script
        ("PMI_RANK=0 PMI_SIZE=1", None),
    ],
)
def test_launchers_are_recognised(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(x.split("=") for x in variables.split()))
    assert launch_info() == expected


@pytest.mark.parametrize(("local_rank", "expected"), [(0, "a"), (2, "c"), (4, "b")])
def test_ranks_take_a_machines_gpus_in_turn(monkeypatch, local_rank, expected):
    monkeypatch.setattr(device, "_accelerators", lambda kind: "abc")
    monkeypatch.setattr(device, "launch_info", lambda: LaunchInfo(9, 16, local_rank))
    assert (device.place_for("cuda"), device.place_for("cuda:0")) == (expected, "a")


@pytest.mark.parametrize(
    ("affinities", "chosen", "threads", "is_crowded"),
    [
        ([range(8)] * 3, "", 2, False),
        ([range(2)] * 3, "", 1, True),
        ([range(4), range(4, 8)], "", 4, False),
        ([range(4), range(4), range(4, 8)], "", 2, False),
        ([range(8)] * 2, "8", 8, True),
    ],
)
def test_ranks_divide_the_cores_that_they_share(
    monkeypatch, affinities, chosen, threads, is_crowded
):
    own = set(affinities[0])
    monkeypatch.setenv("SAMPAN_NUM_THREADS", chosen)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: own, raising=False)
    monkeypatch.setattr(rendezvous, "usable_cores", lambda: len(own))
    monkeypatch.setattr(device.backend_at(None), "threads", len(own))
    monkeypatch.setattr(polling, "is_crowded", None)
    rendezvous._divide_cores(SimpleNamespace(gather_values=lambda _: affinities))
    assert (sp.get_num_threads(), polling.is_crowded) == (threads, is_crowded)
