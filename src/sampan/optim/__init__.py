"""Optimizers and learning-rate schedules."""

from sampan.optim import lr_scheduler
from sampan.optim.algorithms import SGD, Adam
from sampan.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "Optimizer", "lr_scheduler"]
