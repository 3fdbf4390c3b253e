"""Starting ranks. That takes about a second, so a test file runs all of its cases in one job.

A case is a function of no arguments in the test file, named `case_...`. Every rank calls it:

    def case_sum():
        return world().sum(np.ones(2))

    @pytest.mark.parametrize("size", [2, 3])
    def test_sum(ranks, size):
        for total in ranks(size)["sum"]:  # what each rank returned
            assert total.tolist() == [size, size]

A case that raises on every rank fails only the tests that ask for it. One that leaves other ranks
waiting ends the job. Under `ranks`, the working directory is a temporary one that all share.
"""

import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PATIENCE = 600  # seconds; only a deadlock should ever use them up


@pytest.fixture(scope="session")
def mpiexec():
    """The path of the launcher that comes with the `mpi` extra."""
    path = Path(sysconfig.get_path("scripts"), "mpiexec")
    if not (importlib.util.find_spec("mpi4py") and path.exists()):
        pytest.skip("ranks need MPI; install the mpi extra")
    return str(path)


@pytest.fixture(scope="session")
def launch(mpiexec):
    """`launch(2, "-m", "sampan", ..., cwd=..., NAME="value")` runs Python on so many ranks."""

    def run(size, *arguments, cwd=None, **variables):
        paths = [str(TESTS), str(TESTS / "distributed"), *filter(None, [os.getenv("PYTHONPATH")])]
        defaults = {"PYTHONPATH": os.pathsep.join(paths), "MPIEXEC_TIMEOUT": str(PATIENCE)}
        defaults |= {"SAMPAN_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "UCX_TLS": "self,sm"}
        return subprocess.run(
            [mpiexec, "-n", str(size), sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | defaults | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture(scope="module")
def ranks(request, launch, tmp_path_factory):
    """`ranks(size, NAME="value")` runs the module's cases, once, with those variables set."""

    @functools.cache
    def run(size, **variables):
        folder = tmp_path_factory.mktemp(f"ranks-{size}")
        runner = Path(__file__).with_name("run_cases.py")
        job = launch(size, runner, request.module.__file__, cwd=folder, **variables)
        return Outcomes(folder, size, job)

    return run


class Outcomes:
    """`outcomes[name]` lists what `case_name` returned on each rank."""

    def __init__(self, folder, size, job):
        self.folder, self.size, self.job = folder, size, job

    def __getitem__(self, name):
        paths = [self.folder / f"case_{name}.{rank}.pickle" for rank in range(self.size)]
        outcomes = {n: pickle.loads(x.read_bytes()) for n, x in enumerate(paths) if x.exists()}
        for rank, (_, error) in outcomes.items():
            if error:
                pytest.fail(f"rank {rank} of {self.size}: {error}", pytrace=False)
        if len(outcomes) < self.size:
            pytest.fail(f"the job ended before {name} did:\n{self.job.stderr}", pytrace=False)
        return [value for value, _ in outcomes.values()]
