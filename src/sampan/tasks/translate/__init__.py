"""The `translate` task: learn from pairs of sentences to turn the one into the other."""

from sampan.tasks.translate.model import Translator, train
from sampan.tasks.translate.settings import Settings as Settings

__all__ = ["Translator", "train"]
