"""Training on several processes, which MPI starts and connects."""

from sampan.distributed.allreduce import AllReduce
from sampan.distributed.group import Group
from sampan.distributed.joining import world
from sampan.distributed.strategy import Strategy

__all__ = ["AllReduce", "Group", "Strategy", "world"]
