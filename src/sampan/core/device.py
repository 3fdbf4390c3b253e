"""Devices: where tensors live and programs run."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sampan.backends.cpu.backend import CpuBackend
    from sampan.backends.interface import Backend


class Device:
    """A place for tensors, by name: "cpu", or "auto" for the best one available."""

    def __init__(self, name: str | Device) -> None:
        if str(name) not in ("auto", "cpu", "cpu:0"):
            raise ValueError(f"there is no device {str(name)!r}; the devices are: cpu")
        self.type = "cpu"

    def __str__(self) -> str:
        return self.type

    def __repr__(self) -> str:
        return f"Device({self.type!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.type == other.type

    def __hash__(self) -> int:
        return hash(self.type)

    def describe(self) -> dict[str, str]:
        """Facts about the hardware and the compiler that serves it, by name."""
        return backend_of(self).describe()


CPU = Device("cpu")


def devices() -> list[Device]:
    """The devices that this machine offers."""
    return [CPU]


def backend_of(device: Device) -> Backend:
    return _cpu_backend()


def get_num_threads() -> int:
    """How many threads run a compiled program on the CPU."""
    return _cpu_backend().threads


def set_num_threads(threads: int) -> None:
    """Set how many threads run a compiled program on the CPU."""
    _cpu_backend().threads = threads


@functools.cache
def _cpu_backend() -> CpuBackend:
    # The compiler loads on first use, which keeps `import sampan` quick.
    from sampan.backends.cpu.backend import CpuBackend

    return CpuBackend()
