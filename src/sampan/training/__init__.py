"""The training loop."""

from sampan.training.trainer import Trainer

__all__ = ["Trainer"]
