"""The `custom` task: the user's own network, trained on what the user's own provider yields."""

from sampan.tasks.custom.model import CustomModel
from sampan.tasks.custom.recipe import train
from sampan.tasks.custom.settings import Settings as Settings

__all__ = ["CustomModel", "train"]
