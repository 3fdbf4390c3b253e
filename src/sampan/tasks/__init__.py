"""One recipe for each task: from data files to a model, and from a model to results."""

from sampan.tasks import language_model

__all__ = ["language_model"]
