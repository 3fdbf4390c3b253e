"""The frameworks that compete. Nothing here imports one until it is asked for."""

from __future__ import annotations

import importlib
import importlib.util
from typing import NamedTuple

from benchmarks.contenders.runner import Runner
from benchmarks.workloads import Inference, Workload


class Contender(NamedTuple):
    library: str  # what a user imports, and the name of the module here that uses it
    training: str  # the names of its runners in that module
    inference: str | None = None

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None

    def load(self, workload: Workload) -> type[Runner] | None:
        """Its runner for `workload`, if it has one."""
        name = self.inference if isinstance(workload, Inference) else self.training
        if name is None:
            return None
        runner = getattr(importlib.import_module(f"{__name__}.{self.library}"), name)
        return runner if type(workload) in runner.models else None


CONTENDERS = {
    "sampan": Contender("sampan", "SampanTraining", "SampanInference"),
    "torch": Contender("torch", "EagerTraining", "EagerInference"),
    "torch.compile": Contender("torch", "CompiledTraining", "CompiledInference"),
    "torch.graph": Contender("torch", "GraphTraining"),
    "jax": Contender("jax", "JaxTraining"),
    "tinygrad": Contender("tinygrad", "TinygradTraining"),
}
SUBJECT = "sampan"
REFERENCE = "torch"  # whose outputs the others must match
PEERS = {  # on each type of device
    "cpu": ["torch", "torch.compile", "jax"],
    "opencl": ["tinygrad"],
    "cuda": ["torch", "torch.compile", "torch.graph", "jax"],
}
