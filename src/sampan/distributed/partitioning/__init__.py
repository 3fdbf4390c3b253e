"""Model and hybrid parallelism."""

from sampan.distributed.partitioning.strategy import Partition

__all__ = ["Partition"]
