"""The strategies by name."""

from __future__ import annotations

from sampan.distributed.allreduce import AllReduce
from sampan.distributed.hogwild import Hogwild
from sampan.distributed.joining import world
from sampan.distributed.parameter_server.strategy import ParameterServer
from sampan.distributed.partitioning.layers import marked_layers
from sampan.distributed.partitioning.strategy import Partition
from sampan.distributed.strategy import Strategy
from sampan.nn import Module

# A task gives a class those of its settings that the constructor names; see tasks/distribution.py.
STRATEGIES: dict[str, type[Strategy]] = {
    "single": Strategy,
    "allreduce": AllReduce,
    "parameter-server": ParameterServer,
    "hogwild": Hogwild,
    "partition": Partition,
}


def as_strategy(strategy: Strategy | str | None, model: Module) -> Strategy:
    """With None, that is the single process, or under a launcher what the model asks for."""
    if strategy is None:
        shared = "partition" if marked_layers(model) else "allreduce"
        strategy = shared if world().size > 1 else "single"
    if isinstance(strategy, str):
        if strategy not in STRATEGIES:
            known = ", ".join(STRATEGIES)
            raise ValueError(f"there is no strategy {strategy!r}; there are: {known}")
        return STRATEGIES[strategy]()
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be a Strategy or the name of one, not {strategy!r}")
    return strategy
