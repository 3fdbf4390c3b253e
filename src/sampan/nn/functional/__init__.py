"""Layers and losses as plain functions. Most are compositions, which the compiler fuses."""

from sampan.nn.functional.activations import gelu, log_softmax, relu, sigmoid, softmax, tanh
from sampan.nn.functional.dense import linear
from sampan.nn.functional.embeddings import embedding
from sampan.nn.functional.losses import cross_entropy
from sampan.nn.functional.noise import dropout
from sampan.nn.functional.normalization import layer_norm

__all__ = [
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
