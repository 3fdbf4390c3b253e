"""Network definitions."""

from sampan.zoo.bert import Bert
from sampan.zoo.language_model import RecurrentLanguageModel
from sampan.zoo.tagger import RecurrentTagger
from sampan.zoo.translator import AttentionTranslator

__all__ = ["AttentionTranslator", "Bert", "RecurrentLanguageModel", "RecurrentTagger"]
