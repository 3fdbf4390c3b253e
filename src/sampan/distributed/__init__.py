"""Training on several processes, which MPI starts and connects."""

from sampan.distributed.allreduce import AllReduce
from sampan.distributed.group import Group
from sampan.distributed.hogwild import Hogwild
from sampan.distributed.joining import world
from sampan.distributed.parameter_server.strategy import ParameterServer
from sampan.distributed.partitioning.strategy import Partition

__all__ = ["AllReduce", "Group", "Hogwild", "ParameterServer", "Partition", "world"]
