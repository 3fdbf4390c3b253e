"""Sampan: a small deep-learning framework that compiles the whole training step."""

import importlib
import os
from typing import TYPE_CHECKING

from sampan import autograd, metrics, nn, optim
from sampan.core.autograd import enable_grad, is_grad_enabled, no_grad
from sampan.core.compile import Compiled, compile
from sampan.core.context import TraceError
from sampan.core.creation import (
    arange,
    bernoulli,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    get_rng_state,
    manual_seed,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    set_rng_state,
    tensor,
    zeros,
    zeros_like,
)
from sampan.core.device import Device, devices, get_num_threads, set_num_threads
from sampan.core.einsum import einsum
from sampan.core.functions import allclose, cat, equal, stack, where
from sampan.core.profile import Profile
from sampan.core.scan import scan
from sampan.core.tensor import Tensor
from sampan.ir.dtypes import DType as dtype
from sampan.ir.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from sampan.ir.dtypes import bool_ as bool
from sampan.ir.rounding import batch_invariant, set_float32_matmul_precision
from sampan.nn import FeedForwardNet

if TYPE_CHECKING:
    from sampan.formats import Snapshot
    from sampan.training import Trainer
else:
    # These load safetensors and rich on first use, which keeps `import sampan` quick.
    _LAZY = {"Snapshot": "sampan.formats", "Trainer": "sampan.training"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'sampan' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


if "PMI_FD" in os.environ:  # under MPICH's launcher
    importlib.import_module("sampan.distributed.joining").join_on_error()

__version__ = "0.1.0"

long = int64

# As in PyTorch, these methods are functions too: `sampan.tanh(x)` is `x.tanh()`.
abs = Tensor.abs
acos = Tensor.acos
acosh = Tensor.acosh
all = Tensor.all
amax = Tensor.amax
amin = Tensor.amin
any = Tensor.any
argmax = Tensor.argmax
argmin = Tensor.argmin
argsort = Tensor.argsort
asin = Tensor.asin
asinh = Tensor.asinh
atan = Tensor.atan
atanh = Tensor.atanh
ceil = Tensor.ceil
chunk = Tensor.chunk
clamp = Tensor.clamp
cos = Tensor.cos
cosh = Tensor.cosh
cumprod = Tensor.cumprod
cumsum = Tensor.cumsum
erf = Tensor.erf
exp = Tensor.exp
expm1 = Tensor.expm1
flatten = Tensor.flatten
flip = Tensor.flip
floor = Tensor.floor
fmod = Tensor.fmod
gather = Tensor.gather
isfinite = Tensor.isfinite
isinf = Tensor.isinf
isnan = Tensor.isnan
log = Tensor.log
log1p = Tensor.log1p
log_softmax = Tensor.log_softmax
logsumexp = Tensor.logsumexp
matmul = Tensor.matmul
max = Tensor.max
maximum = Tensor.maximum
mean = Tensor.mean
min = Tensor.min
minimum = Tensor.minimum
permute = Tensor.permute
pow = Tensor.pow
prod = Tensor.prod
reciprocal = Tensor.reciprocal
relu = Tensor.relu
reshape = Tensor.reshape
round = Tensor.round
rsqrt = Tensor.rsqrt
sigmoid = Tensor.sigmoid
sign = Tensor.sign
sin = Tensor.sin
sinh = Tensor.sinh
softmax = Tensor.softmax
sort = Tensor.sort
split = Tensor.split
sqrt = Tensor.sqrt
square = Tensor.square
squeeze = Tensor.squeeze
std = Tensor.std
sum = Tensor.sum
tan = Tensor.tan
tanh = Tensor.tanh
topk = Tensor.topk
transpose = Tensor.transpose
tril = Tensor.tril
triu = Tensor.triu
trunc = Tensor.trunc
unsqueeze = Tensor.unsqueeze
var = Tensor.var

__all__ = [
    "Compiled",
    "Device",
    "FeedForwardNet",
    "Profile",
    "Snapshot",
    "Tensor",
    "TraceError",
    "Trainer",
    "abs",
    "acos",
    "acosh",
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "autograd",
    "batch_invariant",
    "bernoulli",
    "bfloat16",
    "bool",
    "cat",
    "ceil",
    "chunk",
    "clamp",
    "compile",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "devices",
    "dtype",
    "einsum",
    "enable_grad",
    "equal",
    "erf",
    "exp",
    "expm1",
    "eye",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "fmod",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "gather",
    "get_num_threads",
    "get_rng_state",
    "int32",
    "int64",
    "is_grad_enabled",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "long",
    "manual_seed",
    "matmul",
    "max",
    "maximum",
    "mean",
    "metrics",
    "min",
    "minimum",
    "nn",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "permute",
    "pow",
    "prod",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "reciprocal",
    "relu",
    "reshape",
    "round",
    "rsqrt",
    "scan",
    "set_float32_matmul_precision",
    "set_num_threads",
    "set_rng_state",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "sum",
    "tan",
    "tanh",
    "tensor",
    "topk",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "unsqueeze",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
