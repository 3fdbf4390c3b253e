"""The `classify-text` task: learn to give texts, or pairs of texts, one label or several."""

from sampan.tasks.classify_text.model import TextClassifier, train
from sampan.tasks.classify_text.settings import Settings as Settings

__all__ = ["TextClassifier", "train"]
