"""Layers and losses."""

from sampan.nn import functional, utils
from sampan.nn.activations import ReLU, Sigmoid, Tanh
from sampan.nn.containers import ModuleList, Sequential
from sampan.nn.dense import Linear
from sampan.nn.embeddings import Embedding
from sampan.nn.losses import CrossEntropyLoss
from sampan.nn.module import Module
from sampan.nn.noise import Dropout
from sampan.nn.normalization import LayerNorm
from sampan.nn.parameter import Parameter
from sampan.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
    "functional",
    "utils",
]
