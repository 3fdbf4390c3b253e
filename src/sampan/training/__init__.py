"""The training loop, with its callbacks and checkpoints."""

from sampan.training.callbacks import Callback, EarlyStopping, LearningCurve, Run, TensorBoard
from sampan.training.trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "LearningCurve", "Run", "TensorBoard", "Trainer"]
