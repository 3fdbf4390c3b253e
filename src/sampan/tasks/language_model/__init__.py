"""The `language-model` task: learn to continue a text, by character or by word."""

from sampan.tasks.language_model.model import LanguageModel
from sampan.tasks.language_model.recipe import train
from sampan.tasks.language_model.settings import Settings as Settings

__all__ = ["LanguageModel", "train"]
