"""What the rest of Sampan asks of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph
from sampan.ir.node import Contents
from sampan.ir.sizes import Bindings


class DeviceError(RuntimeError):
    """A device or its compiler cannot do what a correct program asks of it."""


class UnavailableError(DeviceError):
    """This machine lacks the package, the driver or the hardware for a kind of device."""


class UnusableError(UnavailableError):
    """It has the hardware, or its driver, in a form that Sampan cannot use."""


class Timing(NamedTuple):
    """The time that one kernel took in one run, over all of its launches."""

    kernel: str
    launches: int
    seconds: float
    flops: int  # of matrix products; zero for other kernels


class Executable(Protocol):
    """A program that is ready to run. If a run raises, its inputs are unchanged.

    A Ctrl-C may stop a run that has written nothing yet, inside `interrupts.held()` too. One that
    comes later takes effect as the run returns, so hold it to tell the two apart.
    """

    def run(
        self, inputs: Sequence[Any], sizes: Bindings, timings: list[Timing] | None = None
    ) -> Sequence[Contents]:
        """Update the written inputs in place, and return the results in fresh memory.

        Each input and result is a dense array in the place that its node names.
        """

    def describe(self, kernels: bool) -> str:
        """The program as text, followed by the source of its kernels if `kernels`."""


class Backend(Protocol):
    def describe(self) -> dict[str, str]:
        """Facts about the hardware and the compiler, by name."""

    def synchronize(self) -> None:
        """Wait for all the work that has been started."""

    def peak_memory(self) -> int:
        """The most bytes of an accelerator's memory that have been held at once."""

    def load(
        self, graph: Graph, captured: Sequence[Any], written: Sequence[int], mixed: DType | None
    ) -> Executable:
        """Compile `graph`, whose last outputs are new values for the inputs at `written`.

        Its last inputs are the `captured` arrays in every run, which is given only the others.
        Float32 products take their operands in the type `mixed`, if there is one.
        Only one thread at a time calls this.
        """
