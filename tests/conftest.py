"""What every test gets: a kernel cache, a fixed seed, and the modes and devices to ask for."""

import os
import shutil
import signal
import tempfile

import pytest
from helpers import examples
from hypothesis import settings

import sampan as sp

settings.register_profile(
    "sampan", max_examples=examples(200), derandomize=True, database=None, deadline=None
)
settings.load_profile("sampan")


def pytest_configure(config):
    """Parallel workers and subprocesses inherit the variable, and so share the cache."""
    # A shell starts background jobs with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "SAMPAN_CACHE_DIR" not in os.environ:
        directory = os.environ["SAMPAN_CACHE_DIR"] = tempfile.mkdtemp(prefix="sampan-kernels-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seeded():
    sp.manual_seed(0)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """A decorator that leaves a function as it is, or compiles it."""
    return sp.compile if request.param == "compiled" else lambda function: function


@pytest.fixture(params=sp.devices(), ids=str)
def device(request):
    """Each device of this machine in turn."""
    return request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is the oracle; install the peers extra")
