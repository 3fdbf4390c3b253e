"""Collectives between simulated CUDA devices, through a simulated NCCL and through the host."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn, optim
from sampan.distributed import nccl, world
from sampan.distributed.collectives import all_gather, all_reduce, start_sum

TESTS = Path(__file__).parents[1]
STEPS = 4  # one is launched directly, and the others replay


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(ranks, tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("nccl", "cudnn", "nvmath"))):
        pytest.skip("install the cuda and nccl extras")
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the simulator needs Linux, x86-64 and g++")
    from cuda.pathfinder import find_nvidia_header_directory

    if not all(map(find_nvidia_header_directory, ("cudart", "cublas", "nvcc", "cccl"))):
        pytest.skip("the simulator needs the headers in cuda-toolkit[cccl,crt]")
    folder = str(tmp_path_factory.mktemp("simulator"))
    paths = [TESTS, TESTS / "backends/cuda/simulator", os.environ.get("PYTHONPATH", "")]
    variables = {"SIMULATOR": folder, "SAMPAN_CACHE_DIR": folder}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    build = "import simulated_nccl; simulated_nccl.build()"
    subprocess.run([sys.executable, "-c", build], env=os.environ | variables, check=True)
    return ranks(2, **variables)


def case_setting_up():
    import cuda_simulator
    import simulated_nccl

    simulated_nccl.install()
    cuda_simulator.FOLDER /= f"rank{world().rank}"  # or both would build one kernel in one file
    cuda_simulator.FOLDER.mkdir()


def train(device):
    """Returns the results of some steps, NCCL's calls, the graphs launched, and any warnings."""
    import cuda_simulator
    import simulated_nccl

    group, weight = world().split(0), sp.zeros(3).to(device)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            nccl.connect(group, [weight])

    @sp.compile
    def step(x):
        started = start_sum([x * 2, x + weight], group)
        joined = all_gather(x[: group.rank + 1] + 1, group, 0, [1, 2])
        weight.add_(sum(started.wait()) + joined)
        return all_gather(weight, group)

    simulated_nccl.calls.clear()
    replays = cuda_simulator.driver.counted(b"replay")
    results = [step(sp.arange(3.0) * n + group.rank).cpu().numpy() for n in range(STEPS)]
    replays = cuda_simulator.driver.counted(b"replay") - replays
    results.append(all_reduce(weight, group).cpu().numpy())
    results.append(all_reduce(sp.ones(2, dtype=sp.bfloat16), group).float().numpy())
    return results, simulated_nccl.calls.copy(), replays, [str(x.message) for x in warned]


def expected():
    weight, results = np.zeros(3, np.float32), []
    for n in range(STEPS):
        first, second = (np.arange(3, dtype=np.float32) * n + rank for rank in range(2))
        weight = 3 * weight + 3 * (first + second) + np.concatenate([first[:1], second[:2]]) + 1
        results.append(np.tile(weight, 2))
    return [*results, 2 * weight, np.full(2, 2, np.float32)]


def case_two_gpus():
    return train("cuda")


def test_ranks_with_a_gpu_each_use_nccl_between_their_graphs(outcomes):
    assert outcomes["setting_up"] == [None, None]
    for results, calls, replays, warned in outcomes["two_gpus"]:
        assert_same(results, expected())
        each_step = ["all_reduce", "broadcast", "broadcast", "all_gather"]
        assert calls == each_step * STEPS + ["all_reduce"] * 2
        assert replays >= 3 * (STEPS - 1)
        assert not warned


def fit(device):
    sp.manual_seed(0)
    model, batch = nn.Linear(3, 2).to(device), (sp.randn(4, 3), sp.tensor([0, 1, 1, 0]))
    sp.Trainer(model, optim.SGD(model.parameters(), lr=0.1), progress=False).fit([batch] * STEPS)
    return [x.detach().cpu().numpy() for x in model.parameters()]


def case_trainer():
    import simulated_nccl

    simulated_nccl.calls.clear()
    return fit("cuda"), simulated_nccl.calls.copy()


def test_a_trainer_sums_its_gradients_through_nccl(outcomes):
    for weights, calls in outcomes["trainer"]:
        assert_close(weights, fit("cpu"))
        assert calls == ["all_reduce"] * STEPS


def case_gpu_and_cpu():
    return train("cpu" if world().rank else "cuda")


def test_a_gpu_meets_a_cpu_on_the_host(outcomes):
    for rank, (results, calls, replays, warned) in enumerate(outcomes["gpu_and_cpu"]):
        assert_same(results, expected())
        assert (calls, bool(replays), warned) == ([], rank == 0, [])


def case_shared_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMULATED_GPU", "1")
        return train("cuda")


def case_missing_package():
    import sampan.backends.cuda

    if world().rank:
        del sys.modules["sampan.backends.cuda.nccl"], sampan.backends.cuda.nccl
        sys.modules["nccl.bindings"] = None
    return train("cuda")


@pytest.mark.parametrize(
    ("case", "words"), [("shared_gpu", "share a GPU"), ("missing_package", "rank 1 cannot load")]
)
def test_gpus_that_cannot_use_nccl_go_through_the_host_and_say_why(outcomes, case, words):
    for results, calls, *_ in outcomes[case]:
        assert_same(results, expected())
        assert not calls
    assert words in outcomes[case][0][-1][0]
