"""The `rbm` task: learn features of images without labels, by contrastive divergence."""

from sampan.tasks.rbm.model import RBMModel
from sampan.tasks.rbm.recipe import train
from sampan.tasks.rbm.settings import Settings as Settings

__all__ = ["RBMModel", "train"]
