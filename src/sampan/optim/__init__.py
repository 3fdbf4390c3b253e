"""Optimizers and learning-rate schedules."""

from sampan.optim import lr_scheduler
from sampan.optim.algorithms import LAMB, LARS, SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from sampan.optim.optimizer import Optimizer

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]
