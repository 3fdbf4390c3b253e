"""What the rest of Sampan asks of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sampan.ir.graph import Graph
from sampan.ir.node import Array
from sampan.ir.sizes import Bindings


class Timing(NamedTuple):
    """The time that one kernel took in one run, over all of its launches."""

    kernel: str
    launches: int
    seconds: float
    flops: int  # of matrix products; zero for other kernels


class Executable(Protocol):
    """A program that is ready to run. If a run raises, its inputs are unchanged."""

    def run(
        self, inputs: Sequence[Array], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[Array]:
        """Update the written inputs in place, and return the results in fresh memory."""

    def describe(self, kernels: bool) -> str:
        """The program as text, followed by the source of its kernels if `kernels`."""


class Backend(Protocol):
    def describe(self) -> dict[str, str]:
        """Facts about the hardware and the compiler, by name."""

    def load(self, graph: Graph, written: Sequence[int]) -> Executable:
        """Compile `graph`, whose last outputs are new values for the inputs at `written`.

        Only one thread at a time calls this.
        """
