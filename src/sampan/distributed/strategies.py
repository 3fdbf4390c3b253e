"""The strategies by name. Each one's module loads on first use."""

from __future__ import annotations

import importlib

from sampan.distributed.joining import world
from sampan.distributed.partitioning.layers import marked_layers
from sampan.distributed.strategy import Strategy
from sampan.nn import Module

# With the module and the class of each. A task gives a class those of its settings that the
# constructor names; see tasks/distribution.py.
STRATEGIES = {
    "single": ("strategy", "Strategy"),
    "allreduce": ("allreduce", "AllReduce"),
    "parameter-server": ("parameter_server", "ParameterServer"),
    "hogwild": ("hogwild", "Hogwild"),
    "partition": ("partitioning", "Partition"),
}


def strategy_class(name: str) -> type[Strategy]:
    if name not in STRATEGIES:
        raise ValueError(f"there is no strategy {name!r}; there are: {', '.join(STRATEGIES)}")
    module, kind = STRATEGIES[name]
    found: type[Strategy] = getattr(importlib.import_module(f"sampan.distributed.{module}"), kind)
    return found


def as_strategy(strategy: Strategy | str | None, model: Module) -> Strategy:
    """With None, that is the single process, or under a launcher what the model asks for."""
    if strategy is None:
        shared = "partition" if marked_layers(model) else "allreduce"
        strategy = shared if world().size > 1 else "single"
    if isinstance(strategy, str):
        return strategy_class(strategy)()
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be a Strategy or the name of one, not {strategy!r}")
    return strategy
