"""From data files to a model, and from a model to results.

Import a task by its name, as in `from sampan.tasks import classify_text`. To write one of your own,
subclass `TaskModel` and `register` it; docs/architecture.md has an example.
"""

from sampan.tasks.interface import Interface
from sampan.tasks.predict import Predictions, Predictor
from sampan.tasks.registry import load, register
from sampan.tasks.run import train
from sampan.tasks.settings import TaskSettings, setting
from sampan.tasks.task import Data, Example, Objective, Plan, Setup, TaskModel

__all__ = [
    "Data",
    "Example",
    "Interface",
    "Objective",
    "Plan",
    "Predictions",
    "Predictor",
    "Setup",
    "TaskModel",
    "TaskSettings",
    "load",
    "register",
    "setting",
    "train",
]
