"""What the shared GPU code asks of OpenCL or CUDA. All work goes through one queue, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from sampan.backends.gpu.kernel import Hardware, Kernel
from sampan.backends.gpu.plan import Launch, Multiplication, Plan
from sampan.ir.node import Array

Handle: TypeAlias = Any  # one allocation of device memory


class Driver(Protocol):
    hardware: Hardware
    memory_bytes: int
    allocation_bytes: int  # the most in one allocation

    def describe(self) -> dict[str, str]:
        """Facts about the device, by name."""

    def active(self) -> AbstractContextManager[object]:
        """The context of all calls below. In it, running out of memory raises `MemoryError`."""

    def allocate(self, size: int) -> Handle: ...

    def free(self, handle: Handle) -> None:
        """Give memory back, once the work that has been started is done with it."""

    def upload(self, handle: Handle, source: Array, offset: int = 0) -> None:
        """Start to copy an array in C order, as it is now, to a byte `offset`."""

    def download(self, destination: Array, handle: Handle, offset: int) -> Callable[[], object]:
        """Start to fill an array from a byte `offset`. Returns a function that waits for that."""

    def build(self, kernels: Collection[Kernel]) -> set[Kernel]:
        """Make kernels ready. Returns those that the device cannot run in groups of their size."""

    def launcher(self, kernel: Kernel, launch: Launch) -> Callable[..., object]:
        """A function that starts a kernel, given a handle and an offset for each pointer."""

    def multiply(self, plan: Plan, product: Multiplication) -> None: ...

    def flush(self) -> None:
        """Send the device all the work that has been started."""

    def synchronize(self) -> None: ...
