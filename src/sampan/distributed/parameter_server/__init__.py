"""Servers that hold the parameters and apply the optimizer, for workers that send gradients."""

from sampan.distributed.parameter_server.strategy import ParameterServer

__all__ = ["ParameterServer"]
