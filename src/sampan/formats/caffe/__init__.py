"""Caffe's definitions, weights and solvers."""

from sampan.formats.caffe.files import read_mean
from sampan.formats.caffe.losses import Loss
from sampan.formats.caffe.model import Model, load, read_model
from sampan.formats.caffe.solver import Solver, read_solver
from sampan.formats.caffe.sources import Transform
from sampan.formats.caffe.weights import Multipliers

__all__ = [
    "Loss",
    "Model",
    "Multipliers",
    "Solver",
    "Transform",
    "load",
    "read_mean",
    "read_model",
    "read_solver",
]
