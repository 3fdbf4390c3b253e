"""What every test gets: a kernel cache, a fixed seed, and the modes and devices to ask for."""

import contextlib
import functools
import math
import os
import shutil
import signal
import tempfile
import zlib
from collections import defaultdict

import pytest
from accelerators import Simulated
from helpers import EFFORT, NATIVE, examples
from hypothesis import settings

import sampan as sp
from sampan.core.deferred.programs import plain
from sampan.core.device import backend_at
from sampan.core.jit.compile import repeatable

_OF_THE_COMPILER = {"backends", "compiler", "ir", "test_new_sizes", "test_random_graphs"}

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
    # Otherwise PoCL builds each kernel a second time at its first launch, into the user's cache.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    os.environ.setdefault("POCL_CACHE_DIR", os.path.join(os.environ["SAMPAN_CACHE_DIR"], "pocl"))
    platforms = [x.describe()["platform"] for x in sp.devices() if x.type == "opencl"]
    if EFFORT <= 1 and all("Portable Computing Language" in x for x in platforms):
        # Optimising takes PoCL longer than all the rest of a build, and than running small tests.
        os.environ.setdefault("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")


def pytest_generate_tests(metafunc):
    """`device` is each device of this machine in turn, and `accelerator` each but the CPU."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", sp.devices(), ids=str)
    if "accelerator" in metafunc.fixturenames and not hasattr(metafunc.module, "accelerator"):
        absent = pytest.param(None, marks=pytest.mark.skip(reason="there is no accelerator"))
        metafunc.parametrize("accelerator", sp.devices()[1:] or [absent], ids=str)
    if "mode" in metafunc.fixturenames and "mode" not in _parametrized(metafunc.definition):
        compiled = "traced-on-numpy" if _is_on_numpy(metafunc.definition) else "compiled"
        metafunc.parametrize("mode", ["eager", "plain", compiled], indirect=True)


def pytest_collection_modifyitems(config, items):
    """`make test` leaves out what builds many kernels, and `make test-native` runs just that."""
    if os.environ.get("SAMPAN_TEST_NATIVE") == "all":
        return
    left_out = _unsampled(items) | {item for item in items if item.get_closest_marker("slow")}
    if NATIVE:
        wanted = left_out | {item for item in items if item.get_closest_marker("on_numpy")}
        left_out = set(items) - wanted
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _unsampled(items):
    """Kernels build slowly for accelerators, so a `sampled` test runs a fixed part of its cases.

    OpenCL's builds are the slowest, so there the sample is all that runs.
    """
    cases, dropped = defaultdict(list), set()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        device = params.get("accelerator") or params.get("device")
        if not isinstance(device, sp.Device) or device.type == "cpu":
            continue
        if not (marker := item.get_closest_marker("sampled")):
            dropped.update([item] if device.type == "opencl" else [])
        elif params.get("mode") in ("eager", "plain") and not marker.kwargs.get("eager", True):
            dropped.add(item)
        else:
            cases[item.function, device, marker.args[0]].append(item)
    for (_, _, share), group in cases.items():
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        dropped.update(group[math.ceil(len(group) * share * EFFORT) :])
    return dropped


def _parametrized(definition):
    names = [marker.args[0] for marker in definition.iter_markers("parametrize")]
    return {name for x in names for name in (x.split(",") if isinstance(x, str) else x)}


def _is_on_numpy(node):
    return not NATIVE and node.get_closest_marker("on_numpy") is not None


def _follow_on_numpy(request):
    with pytest.MonkeyPatch.context() as patch:
        if _is_on_numpy(request.node):
            patch.setattr(backend_at(None), "toolchain", None)
            patch.setattr(backend_at(None), "_has_warned", True)
        yield


# A marked module's own fixtures run on NumPy too, but a marked test leaves its neighbours alone.
_module_on_numpy = pytest.fixture(_follow_on_numpy, scope="module", autouse=True)
_test_on_numpy = pytest.fixture(_follow_on_numpy, autouse=True)


@pytest.fixture(autouse=True)
def _without_history():
    """Plain code is compiled once it has run often enough, and then rounds otherwise."""
    sp.manual_seed(0)
    plain.__init__()


@pytest.fixture(autouse=True)
def _eager_oracle(request):
    """Where compiled code is the subject, the plain code that checks it must share none of it."""
    is_wanted = not _OF_THE_COMPILER.isdisjoint([request.path.stem, *request.path.parts[-3:]])
    with repeatable() if is_wanted else contextlib.nullcontext():
        yield


@pytest.fixture
def mode(request):
    """A decorator that runs a function a call at a time, deferred as plain code is, or compiled."""
    return {"eager": sp.eager(), "plain": _to_the_end}.get(request.param, sp.compile)


def _to_the_end(function):
    def run(*args, **kwargs):
        result = sp.eager(False)(function)(*args, **kwargs)
        sp.Device("cpu").synchronize()  # or an error could come later
        return result

    return run


@pytest.fixture
def fresh(accelerator, monkeypatch):
    """Makes `Simulated` devices, which last for one test."""
    return functools.partial(Simulated, monkeypatch, accelerator)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is the oracle; install the peers extra")
