"""The frameworks that compete. Nothing here imports one until it is asked for."""

from __future__ import annotations

import importlib
import importlib.util
from typing import NamedTuple

from benchmarks.contenders.training import Training


class Contender(NamedTuple):
    library: str  # what a user imports, and the name of the module here that uses it
    class_name: str

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None

    def load(self) -> type[Training]:
        return getattr(importlib.import_module(f"{__name__}.{self.library}"), self.class_name)


CONTENDERS = {
    "sampan": Contender("sampan", "SampanTraining"),
    "torch": Contender("torch", "EagerTraining"),
    "torch.compile": Contender("torch", "CompiledTraining"),
    "torch.graph": Contender("torch", "GraphTraining"),
    "jax": Contender("jax", "JaxTraining"),
    "tinygrad": Contender("tinygrad", "TinygradTraining"),
}
SUBJECT = "sampan"
REFERENCE = "torch"  # whose losses the others must match
PEERS = {  # on each type of device
    "cpu": ["torch", "torch.compile", "jax"],
    "opencl": ["tinygrad"],
    "cuda": ["torch", "torch.compile", "torch.graph", "jax"],
}
