"""What a framework must provide to be measured."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from typing import Any

from benchmarks.target import Target
from benchmarks.workloads import Array, Workload, batches


class Training(ABC):
    """A workload's model and optimizer in one framework, from the common initial weights.

    Dropout starts off, because frameworks draw different masks and so could not be compared.
    """

    def __init__(self, workload: Workload, target: Target) -> None:
        self.target = target
        self.batches = itertools.cycle(
            [(self.inputs(inputs), self.tensor(targets)) for inputs, targets in batches(workload)]
        )

    @classmethod  # noqa: B027
    def tune_process(cls, target: Target) -> None:
        """Apply any settings that affect the whole process. A worker does so before all else."""

    @abstractmethod
    def tensor(self, array: Array) -> Any:
        """`array` as the framework's own type, where the model is."""

    def inputs(self, array: Array) -> Any:
        """A batch's inputs as a tensor in the framework's best layout, which is not timed."""
        return self.tensor(array)

    @abstractmethod
    def set_dropout(self, on: bool) -> None:
        """Switch dropout for the steps that follow, of which the first may compile again."""

    @abstractmethod
    def step(self, inputs: Any, targets: Any) -> Any:
        """Train on one batch and return its loss as a tensor. The work may still be under way."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for every step, if the framework runs them in the background."""

    def peak_device_memory(self) -> int | None:
        """The most bytes that it has held on an accelerator, if the framework keeps count."""
        return None

    def forget_tuning_memory(self) -> None:  # noqa: B027
        """Leave out of that peak, if possible, the workspaces that the first step only tried."""

    def losses(self, steps: int) -> list[float]:
        """Take steps and return the loss of each."""
        return [self.step(*next(self.batches)).item() for _ in range(steps)]

    def time(self, steps: int) -> float:
        """Take steps and return the mean seconds for one."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step(*next(self.batches))
        self.synchronize()
        return (time.perf_counter() - start) / steps
