"""Devices: where tensors live and programs run."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sampan.core.deferred.programs import backend_at, cpu_backend
from sampan.core.deferred.tape import current
from sampan.ir.node import Place
from sampan.launcher import launch_info

if TYPE_CHECKING:
    from sampan.backends.gpu.backend import GpuBackend

ACCELERATOR_TYPES = ("cuda", "opencl")  # each is a package of `backends` with a `discovery`
_NAME = re.compile(r"(\w+)(?::([0-9]+))?")


class Device:
    """A place for tensors, by name: "cpu", "cuda[:N]", "opencl[:N]", or "auto".

    "auto" is the best device of a kind on which Sampan has been tested, which so far is the CPU.
    As in PyTorch, a kind of device that the machine lacks can be named, and raises once it is used.
    """

    _absent: str | None = None  # the name of such a one

    def __init__(self, name: str | Device, index: int | None = None) -> None:
        name = str(name) if index is None else f"{name}:{index}"
        match = _NAME.fullmatch(name)
        if match and match[1] in ACCELERATOR_TYPES and why_unavailable(match[1]):
            self._absent = name
        else:
            self._place = _place_named(name)

    @functools.cached_property
    def _place(self) -> Place:
        return _place_named(str(self))

    @property
    def type(self) -> str:
        return str(self).partition(":")[0]

    @property
    def index(self) -> int | None:
        number = str(self).partition(":")[2]
        return int(number) if number else None

    def __str__(self) -> str:
        return self._absent or str(self._place or "cpu")

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def describe(self) -> dict[str, str]:
        """Facts about the hardware and the compiler that serves it, by name."""
        return backend_at(self._place).describe()

    def synchronize(self) -> None:
        """Wait for all work on the device. Reading a value waits by itself; a timing needs this."""
        current.tape.flush()
        backend_at(self._place).synchronize()

    def peak_memory(self) -> int:
        """The most bytes of an accelerator's memory that this process has held at once."""
        return backend_at(self._place).peak_memory()


def devices() -> list[Device]:
    """The devices that this machine offers."""
    usable = [kind for kind in ACCELERATOR_TYPES if not why_unavailable(kind)]
    return [Device("cpu"), *(device_at(x) for kind in usable for x in _accelerators(kind))]


def count_of(kind: str) -> int:
    """It warns where a program would otherwise take the CPU without a word, beside a GPU."""
    from sampan.backends.interface import UnavailableError, UnusableError

    try:
        return len(_accelerators(kind))
    except UnusableError as error:
        warnings.warn(f"{kind} is not available: {error}", RuntimeWarning, stacklevel=1)
    except UnavailableError:
        pass
    return 0


def why_unavailable(kind: str) -> str | None:
    from sampan.backends.interface import UnavailableError

    try:
        _accelerators(kind)
    except UnavailableError as error:
        return str(error)
    return None


def device_at(place: Place) -> Device:
    device = object.__new__(Device)
    device._place = place
    return device


def place_for(device: str | Device) -> Place:
    return device._place if isinstance(device, Device) else _place_named(str(device))


def get_num_threads() -> int:
    """How many threads run a compiled program on the CPU."""
    return cpu_backend().threads


def set_num_threads(threads: int) -> None:
    """Set how many threads run a compiled program on the CPU."""
    cpu_backend().threads = threads


def _place_named(name: str) -> Place:
    if name in ("auto", "cpu", "cpu:0"):
        return None
    match = _NAME.fullmatch(name)
    if match and match[1] in ACCELERATOR_TYPES:
        found = _accelerators(match[1])
        index = int(match[2]) if match[2] else _own_index(len(found))
        if index < len(found):
            return found[index]
    known = ", ".join(map(str, devices()))
    raise ValueError(f"there is no device {name!r}; the devices are: {known}")


def _own_index(count: int) -> int:
    """The ranks on a machine take its devices in turn."""
    launch = launch_info()
    return launch.local_rank % count if launch and count else 0


# Backends load on first use, which keeps `import sampan` quick.
@functools.cache
def _accelerators(kind: str) -> Sequence[GpuBackend]:
    from sampan.backends.gpu.backend import GpuBackend

    discovery = importlib.import_module(f"sampan.backends.{kind}.discovery")
    make = getattr(discovery, "make_backend", GpuBackend)
    return [make(f"{kind}:{n}", driver) for n, driver in enumerate(discovery.find_drivers())]
