"""The `classify-images` task: learn to name what an image shows."""

from sampan.tasks.classify_images.model import ImageClassifier, train
from sampan.tasks.classify_images.settings import Settings as Settings

__all__ = ["ImageClassifier", "train"]
