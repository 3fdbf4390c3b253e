"""Sampan: a small deep-learning framework that compiles the whole training step."""

import importlib
import os
from math import inf, nan, pi
from typing import TYPE_CHECKING

from sampan import autograd, cuda, distributions, metrics, nn, optim, utils
from sampan.core.autograd import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from sampan.core.context import TraceError, eager
from sampan.core.deferred.programs import explain
from sampan.core.device import Device, devices, get_num_threads, set_num_threads
from sampan.core.draws import Generator
from sampan.core.einsum import einsum
from sampan.core.functions import allclose, cat, equal, is_tensor, meshgrid, stack, where
from sampan.core.jit.compile import Compiled, Profile, compile
from sampan.core.operations import finfo
from sampan.core.random import (
    bernoulli,
    get_rng_state,
    manual_seed,
    multinomial,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    set_rng_state,
)
from sampan.core.scan import scan
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import (
    arange,
    as_tensor,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from sampan.ir.dtypes import DType as dtype
from sampan.ir.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from sampan.ir.dtypes import bool_ as bool
from sampan.ir.node import batch_invariant, set_float32_matmul_precision
from sampan.nn import FeedForwardNet

# What to use in place of the PyTorch names that Sampan lacks
_ALTERNATIVES = {
    "FloatTensor": "sampan.tensor(data, dtype=sampan.float32)",
    "LongTensor": "sampan.tensor(data, dtype=sampan.int64)",
    "amp": 'sampan.compile(step, precision="bf16"), which needs no loss scaling',
    "autocast": 'sampan.compile(step, precision="bf16")',
    "distributed": "Trainer, under mpiexec or srun",
    "jit": "sampan.compile",
    "linalg": "sampan.norm for a vector norm; the rest has no counterpart",
    "masked_select": "input[mask], or in compiled code sampan.where",
    "onnx": "sampan.formats.onnx",
    "profiler": "the profile() method of a compiled function",
    "use_deterministic_algorithms": "nothing: runs always repeat",
}

if TYPE_CHECKING:
    from sampan.formats import Snapshot
    from sampan.formats.snapshot import load, save
    from sampan.training import Trainer
else:
    # These load safetensors and rich on first use, which keeps `import sampan` quick.
    _LAZY = {
        "Snapshot": "sampan.formats",
        "Trainer": "sampan.training",
        "load": "sampan.formats.snapshot",
        "save": "sampan.formats.snapshot",
    }

    def __getattr__(name):
        if name in _LAZY:
            return getattr(importlib.import_module(_LAZY[name]), name)
        advice = f"; in its place, use {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else ""
        raise AttributeError(f"module 'sampan' has no attribute {name!r}{advice}")


if "PMI_FD" in os.environ:  # under MPICH's launcher
    importlib.import_module("sampan.distributed.rendezvous").join_on_error()

__version__ = "0.1.0"

# PyTorch's other names
Size = tuple  # type: ignore[type-arg]
concat = cat
device = Device
empty, empty_like = zeros, zeros_like
half, float, double = float16, float32, float64
int, long = int32, int64

# As in PyTorch, these methods are functions too: `sampan.tanh(x)` is `x.tanh()`.
abs = Tensor.abs
acos = Tensor.acos
acosh = Tensor.acosh
add = Tensor.add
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
bmm = Tensor.bmm
ceil = Tensor.ceil
chunk = Tensor.chunk
clamp = Tensor.clamp
clip = Tensor.clip
clone = Tensor.clone
cos = Tensor.cos
cosh = Tensor.cosh
cumprod = Tensor.cumprod
cumsum = Tensor.cumsum
div = Tensor.div
dot = Tensor.dot
eq = Tensor.eq
erf = Tensor.erf
exp = Tensor.exp
expm1 = Tensor.expm1
flatten = Tensor.flatten
flip = Tensor.flip
floor = Tensor.floor
fmod = Tensor.fmod
gather = Tensor.gather
ge = Tensor.ge
gt = Tensor.gt
index_select = Tensor.index_select
isfinite = Tensor.isfinite
isinf = Tensor.isinf
isnan = Tensor.isnan
le = Tensor.le
lerp = Tensor.lerp
log = Tensor.log
log10 = Tensor.log10
log1p = Tensor.log1p
log2 = Tensor.log2
log_softmax = Tensor.log_softmax
logical_and = Tensor.logical_and
logical_not = Tensor.logical_not
logical_or = Tensor.logical_or
logsumexp = Tensor.logsumexp
lt = Tensor.lt
masked_fill = Tensor.masked_fill
matmul = Tensor.matmul
max = Tensor.max
maximum = Tensor.maximum
mean = Tensor.mean
min = Tensor.min
minimum = Tensor.minimum
mm = Tensor.mm
mul = Tensor.mul
nan_to_num = Tensor.nan_to_num
ne = Tensor.ne
neg = Tensor.neg
nonzero = Tensor.nonzero
norm = Tensor.norm
numel = Tensor.numel
outer = Tensor.outer
permute = Tensor.permute
pow = Tensor.pow
prod = Tensor.prod
reciprocal = Tensor.reciprocal
relu = Tensor.relu
repeat_interleave = Tensor.repeat_interleave
reshape = Tensor.reshape
roll = Tensor.roll
round = Tensor.round
rsqrt = Tensor.rsqrt
scatter = Tensor.scatter
scatter_add = Tensor.scatter_add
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
sub = Tensor.sub
sum = Tensor.sum
tan = Tensor.tan
tanh = Tensor.tanh
topk = Tensor.topk
transpose = Tensor.transpose
tril = Tensor.tril
triu = Tensor.triu
trunc = Tensor.trunc
unbind = Tensor.unbind
unsqueeze = Tensor.unsqueeze
var = Tensor.var

__all__ = [
    "Compiled",
    "Device",
    "FeedForwardNet",
    "Generator",
    "Profile",
    "Size",
    "Snapshot",
    "Tensor",
    "TraceError",
    "Trainer",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "as_tensor",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "autograd",
    "batch_invariant",
    "bernoulli",
    "bfloat16",
    "bmm",
    "bool",
    "cat",
    "ceil",
    "chunk",
    "clamp",
    "clip",
    "clone",
    "compile",
    "concat",
    "cos",
    "cosh",
    "cuda",
    "cumprod",
    "cumsum",
    "device",
    "devices",
    "distributions",
    "div",
    "dot",
    "double",
    "dtype",
    "eager",
    "einsum",
    "empty",
    "empty_like",
    "enable_grad",
    "eq",
    "equal",
    "erf",
    "exp",
    "explain",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "flip",
    "float",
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
    "ge",
    "get_num_threads",
    "get_rng_state",
    "gt",
    "half",
    "index_select",
    "inf",
    "inference_mode",
    "int",
    "int32",
    "int64",
    "is_grad_enabled",
    "is_tensor",
    "isfinite",
    "isinf",
    "isnan",
    "le",
    "lerp",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logsumexp",
    "long",
    "lt",
    "manual_seed",
    "masked_fill",
    "matmul",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "metrics",
    "min",
    "minimum",
    "mm",
    "mul",
    "multinomial",
    "nan",
    "nan_to_num",
    "ne",
    "neg",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "normal",
    "numel",
    "ones",
    "ones_like",
    "optim",
    "outer",
    "permute",
    "pi",
    "pow",
    "prod",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "reciprocal",
    "relu",
    "repeat_interleave",
    "reshape",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scan",
    "scatter",
    "scatter_add",
    "set_float32_matmul_precision",
    "set_grad_enabled",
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
    "sub",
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
    "unbind",
    "unsqueeze",
    "utils",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
