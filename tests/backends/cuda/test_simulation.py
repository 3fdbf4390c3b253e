"""Runs the CUDA backend on a simulated device, and has NVRTC build every kernel that it used."""

import ctypes.util
import itertools
import os
import platform
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import sampan as sp

for package in ("cuda.bindings", "cuda.core", "cudnn", "nvmath"):
    pytest.importorskip(package, reason="install the cuda extra")

from cuda.pathfinder import find_nvidia_header_directory  # noqa: E402

from sampan.backends.cuda.programs import architectures, compile_cubin  # noqa: E402

HERE = Path(__file__).parent
OPERATIONS = HERE.parents[1] / "ir" / "test_operations.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the simulator needs Linux, x86-64 and g++")
    if not all(map(find_nvidia_header_directory, ("cudart", "cublas", "nvcc", "cccl"))):
        pytest.skip("the simulator needs the headers in cuda-toolkit[cccl,crt]")
    return tmp_path_factory.mktemp("simulator")


def simulate(folder, *arguments, **variables):
    path = os.pathsep.join([str(HERE / "simulator"), os.environ.get("PYTHONPATH", "")])
    variables |= {"SIMULATOR": folder, "SAMPAN_CACHE_DIR": folder, "PYTHONPATH": path}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    run = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-3000:]
    return run.stdout


@pytest.mark.slow
def test_simulated_runs_match_the_cpu_and_nvrtc_builds_their_kernels(folder):
    tests = HERE / "test_on_device.py", f"{OPERATIONS}::test_compiled_matches_eager"
    options = "-q", "-s", "-p", "cuda_simulator", "-k", "test_on_device or cuda:0"
    printed = simulate(folder, "-m", "pytest", *options, *tests, SAMPAN_TEST_NATIVE=0)
    assert re.search(r"\d{3} passed", printed)

    # Generated kernels share their library, so one build serves them all.
    kernels = defaultdict(dict)
    for path in sorted(folder.glob("*.cu")):
        library, *generated = re.split(
            r"\n(?=KERNEL\(\d+, \d+\) \w+_[0-9a-f]{12}\()", path.read_text()
        )
        kernels[library] |= dict.fromkeys(generated)
    written = "".join(kernels)
    for name in ("unfold", "pool", "scatter", "merge", "densify", "report"):
        assert f") {name}(" in written
    builds = [(90, [library, *generated]) for library, generated in kernels.items()]
    # No source asks for the architecture, so the oldest and the newest share a sample by turns.
    others = itertools.cycle([75, max(architectures())])
    for library, generated in kernels.items():
        builds.append((next(others), [library, *list(generated)[::8]]))
    for architecture, parts in builds:
        cubin, warnings = compile_cubin("\n".join(parts), architecture)
        assert (cubin[:4], warnings) == (b"\x7fELF", "")


@pytest.mark.parametrize(
    ("variables", "before", "words"),
    [
        ({}, "import sys; sys.modules['cuda.bindings'] = None", "install the cuda extra"),
        ({"SIMULATED_VERSION": 12080}, "", "is for CUDA 12.8, and Sampan needs CUDA 13"),
        ({"SIMULATED_DEVICES": 0}, "", "offers no GPU (CUDA_ERROR_NO_DEVICE"),
        ({"SIMULATED_MAJOR": 6}, "", "has compute capability 6.0"),
        ({}, "sp.ones(1).cuda().item()\nif os.fork(): os._exit(os.wait()[1])", "'spawn'"),
    ],
    ids=["no package", "old driver", "no device", "old device", "fork"],
)
def test_what_is_wrong_is_explained_and_the_process_goes_on(folder, variables, before, words):
    script = f"""
import os, cuda_simulator, sampan as sp
{before}
try:
    (sp.ones(2).cuda() + 1).tolist()
except RuntimeError as error:
    print(error, sp.ones(2).sum().item())
"""
    output = simulate(folder, "-c", script, **variables)
    assert words in output
    assert output.endswith(" 2.0\n")


def test_a_missing_driver_is_explained():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has NVIDIA's driver")
    with pytest.raises(RuntimeError, match="driver was not found; install release 580"):
        sp.ones(1).cuda()
