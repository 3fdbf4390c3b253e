"""The training loop, with its callbacks and checkpoints."""

from sampan.training.callbacks import Callback, EarlyStopping
from sampan.training.plots import LearningCurve, TensorBoard
from sampan.training.run import Run
from sampan.training.trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "LearningCurve", "Run", "TensorBoard", "Trainer"]
