"""One recipe for each task: from data files to a model, and from a model to results.

Import a task by its name, as in `from sampan.tasks import classify_text`.
"""

from sampan.tasks.model import TaskModel
from sampan.tasks.predictions import Predictions
from sampan.tasks.registry import load

__all__ = ["Predictions", "TaskModel", "load"]
