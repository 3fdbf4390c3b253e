"""Optimizers."""

from sampan.optim.algorithms import SGD, Adam
from sampan.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "Optimizer"]
