"""Networks by name, and published weights for them."""

from sampan.zoo.bert import Bert
from sampan.zoo.images.catalog import IMAGE_NETWORKS, image_network
from sampan.zoo.images.network import ImageNetwork, Preprocessing
from sampan.zoo.images.published import pretrained_network
from sampan.zoo.latent_factors import RBM

__all__ = [
    "IMAGE_NETWORKS",
    "RBM",
    "Bert",
    "ImageNetwork",
    "Preprocessing",
    "image_network",
    "pretrained_network",
]
