"""Network definitions."""

from sampan.zoo.bert import Bert
from sampan.zoo.factorization import MatrixFactorization
from sampan.zoo.images.catalog import IMAGE_NETWORKS, image_network
from sampan.zoo.images.network import ImageNetwork
from sampan.zoo.images.preprocessing import Preprocessing
from sampan.zoo.images.published import pretrained_network
from sampan.zoo.language_model import RecurrentLanguageModel
from sampan.zoo.rbm import RBM
from sampan.zoo.series import Forecaster, SeriesNetwork
from sampan.zoo.tagger import RecurrentTagger
from sampan.zoo.translator import AttentionTranslator

__all__ = [
    "IMAGE_NETWORKS",
    "RBM",
    "AttentionTranslator",
    "Bert",
    "Forecaster",
    "ImageNetwork",
    "MatrixFactorization",
    "Preprocessing",
    "RecurrentLanguageModel",
    "RecurrentTagger",
    "SeriesNetwork",
    "image_network",
    "pretrained_network",
]
