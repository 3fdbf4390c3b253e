"""The ways of sharing training among ranks, by name. base.py says what one consists of."""

from __future__ import annotations

from sampan.distributed.rendezvous import world
from sampan.distributed.strategies.allreduce import AllReduce
from sampan.distributed.strategies.base import Strategy
from sampan.distributed.strategies.hogwild import Hogwild
from sampan.distributed.strategies.parameter_server import ParameterServer
from sampan.distributed.strategies.partition import Partition
from sampan.distributed.strategies.split_layers import marked_layers
from sampan.nn import Module

# A task gives a class those of its settings that the constructor names.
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
