"""Network definitions."""

from sampan.zoo.language_model import RecurrentLanguageModel

__all__ = ["RecurrentLanguageModel"]
