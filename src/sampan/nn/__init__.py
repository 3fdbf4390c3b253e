"""Layers and losses."""

from sampan.nn import functional, init, utils
from sampan.nn.activations import (
    ELU,
    GELU,
    SELU,
    Hardtanh,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Softsign,
    Tanh,
)
from sampan.nn.arithmetic import Affine, Combine, Elementwise, Reduce, Standardize, TopK
from sampan.nn.attention import AdditiveAttention, MultiheadAttention
from sampan.nn.cells import GRUCell, LSTMCell, RNNCell
from sampan.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from sampan.nn.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from sampan.nn.crf import CRF
from sampan.nn.dense import Linear
from sampan.nn.embeddings import Embedding, EmbeddingBag
from sampan.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from sampan.nn.merging import Add, Concat, Crop, Slice, Split
from sampan.nn.module import Module
from sampan.nn.net.layers import register_layers
from sampan.nn.net.network import FeedForwardNet
from sampan.nn.noise import Dropout, Dropout2d
from sampan.nn.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    GroupNorm,
    InstanceNorm2d,
    LayerNorm,
    LocalResponseNorm,
    RMSNorm,
)
from sampan.nn.parameter import Parameter
from sampan.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from sampan.nn.recurrent import GRU, LSTM, RNN
from sampan.nn.resampling import Upsample
from sampan.nn.reshaping import Flatten, Identity, Repeat, Reshape, Unflatten
from sampan.nn.sequences import SequencePool
from sampan.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = [
    "CRF",
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "Add",
    "AdditiveAttention",
    "Affine",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Combine",
    "Concat",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Crop",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Elementwise",
    "Embedding",
    "EmbeddingBag",
    "FeedForwardNet",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Hardtanh",
    "Identity",
    "InstanceNorm2d",
    "KLDivLoss",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LocalResponseNorm",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "PReLU",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "ReLU6",
    "Reduce",
    "Repeat",
    "Reshape",
    "SequencePool",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Slice",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Softsign",
    "Split",
    "Standardize",
    "Tanh",
    "TopK",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Unflatten",
    "Upsample",
    "functional",
    "init",
    "utils",
]


register_layers({x: globals()[x] for x in __all__ if x not in ("Sequential", "FeedForwardNet")})
