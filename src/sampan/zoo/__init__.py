"""Network definitions."""

from sampan.zoo.bert import Bert
from sampan.zoo.factorization import MatrixFactorization
from sampan.zoo.language_model import RecurrentLanguageModel
from sampan.zoo.series import Forecaster, SeriesNetwork
from sampan.zoo.tagger import RecurrentTagger
from sampan.zoo.translator import AttentionTranslator

__all__ = [
    "AttentionTranslator",
    "Bert",
    "Forecaster",
    "MatrixFactorization",
    "RecurrentLanguageModel",
    "RecurrentTagger",
    "SeriesNetwork",
]
