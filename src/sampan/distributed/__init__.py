"""Training on several processes, which MPI starts and connects."""

from sampan.distributed.group import Group
from sampan.distributed.rendezvous import world
from sampan.distributed.strategies.allreduce import AllReduce
from sampan.distributed.strategies.hogwild import Hogwild
from sampan.distributed.strategies.parameter_server import ParameterServer
from sampan.distributed.strategies.partition import Partition

__all__ = ["AllReduce", "Group", "Hogwild", "ParameterServer", "Partition", "world"]
