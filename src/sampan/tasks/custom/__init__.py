"""The `custom` task: the user's own network, trained on what the user's own provider yields."""

from sampan.tasks.custom.model import CustomModel, train
from sampan.tasks.custom.model import Settings as Settings

__all__ = ["CustomModel", "train"]
