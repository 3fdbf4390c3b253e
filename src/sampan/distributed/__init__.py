"""Training on several processes, which MPI starts and connects."""

from sampan.distributed.group import Group
from sampan.distributed.joining import world

__all__ = ["Group", "world"]
