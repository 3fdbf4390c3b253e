"""The NumPy arrays and PyTorch tensors in an inert pickle, named by their paths."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sampan.formats.weights.binary import (
    Allowance,
    Arrays,
    add,
    check_name,
    elements_of,
    shaped,
    sizes,
    strided,
)
from sampan.formats.weights.pickles import DICT, PERSISTENT, Call, Global
from sampan.ir.dtypes import bfloat16
from sampan.ir.node import Array
from sampan.untrusted import quoted

MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # a container counts again wherever it is referred to

_STORAGES = {
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.storage.UntypedStorage": "uint8",
}
_STORAGES |= {name.replace("torch.", "torch.cuda."): x for name, x in _STORAGES.items()}
_DTYPES = {f"torch.{x}": x for x in [*_STORAGES.values(), "uint16", "uint32", "uint64"]}
_TENSOR, _PARAMETER = "torch._utils._rebuild_tensor", "torch._utils._rebuild_parameter"
_TENSORS = {_TENSOR, f"{_TENSOR}_v2", f"{_TENSOR}_v3"}
_PARAMETERS = {_PARAMETER, f"{_PARAMETER}_with_state", "torch.nn.parameter.Parameter"}
_ARRAY, _BUFFER = "numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"
_MAPPINGS = {"collections.OrderedDict", "collections.defaultdict", "collections.Counter"}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"  # as an nn.Buffer has
# Plain values that checkpoints hold beside their tensors, and parts of the calls above
_OTHERS = {
    f"{module}.{name}"
    for module, names in {
        "builtins": "bool bytearray bytes dict float frozenset int list range set slice str tuple "
        "long unicode xrange",  # as protocol 2 spells int, str and range
        "_codecs": "encode",
        "datetime": "date datetime timedelta timezone",
        "numpy": "core.multiarray.scalar dtype ndarray",
        "pathlib": "PosixPath WindowsPath _local.PosixPath _local.WindowsPath",
        "torch": "Size Tensor device torch_version.TorchVersion",
    }.items()
    for name in names.split()
}
KNOWN = {*_STORAGES, *_DTYPES, *_TENSORS, *_PARAMETERS, _WITH_ATTRIBUTES, _ARRAY, _BUFFER}
KNOWN |= _MAPPINGS | _NAMESPACES | _OTHERS

Storages = Callable[[str], bytes | memoryview]  # a storage's bytes by its key


def find_arrays(root: Any, allowance: Allowance, storages: Storages | None = None) -> Arrays:
    """`{"model": {"w": x}, "epoch": 3}` gives `{"model.w": x}`. Equal views are one array."""
    search = _Search(allowance, storages)
    search.visit(root, "", 0)
    return search.arrays


def storage_of(persistent_id: tuple[Any, ...]) -> tuple[str, np.dtype[Any], int]:
    """The key of a PyTorch storage, its elements' type, and where it starts if it is a view."""
    match persistent_id[:7]:
        case ("storage", Global(kind), str(key), _, _, *rest) if kind in _STORAGES:
            check_name(key)
            match rest:
                case [] | [None]:
                    return key, _dtype(_STORAGES[kind]), 0
                case [(_, start, _)]:  # until PyTorch 0.4
                    return key, _dtype(_STORAGES[kind]), sizes([start], "a storage")[0]
    raise ValueError("its pickle refers to something other than a storage")


class _Search:
    def __init__(self, allowance: Allowance, storages: Storages | None) -> None:
        self.arrays: Arrays = {}
        self._allowance, self._storages = allowance, storages
        self._buffers: dict[str, bytearray] = {}
        self._made: dict[object, Array] = {}
        self._values_left = MAX_VALUES

    def visit(self, value: Any, path: str, depth: int) -> None:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError(f"its pickle holds more than {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise ValueError(f"its pickle contains itself, or is nested over {MAX_DEPTH} deep")
        children: Iterable[Any] = ()  # pairs of a key and a value
        match value:
            case list() | tuple():
                children = enumerate(value)
            case Call(name, (list(pairs),)) if name in _MAPPINGS:  # as Python 2 wrote them
                children = (x if type(x) is list and len(x) == 2 else ("", x) for x in pairs)
            case Call(name) if name == DICT or name in _MAPPINGS:
                children = value.pairs
            case Call(name, _, state) if name in _NAMESPACES:
                self.visit(state, path, depth + 1)
            case Call(name, (Global(maker), _, tuple(args), _)) if name == _WITH_ATTRIBUTES:
                self.visit(Call(maker, args), path, depth + 1)
            case Call(name, (data, *_)) if name in _PARAMETERS:
                self.visit(data, path, depth + 1)
            case Call(name) if name in _TENSORS or name in (_ARRAY, _BUFFER):
                path = path or "tensor"
                read = self._tensor if name in _TENSORS else self._array
                if (array := read(value, repr(path))) is not None:
                    add(self.arrays, path, array)
        for position, (key, child) in enumerate(children):
            label = str(key) if type(key) is int and key.bit_length() <= 64 else key
            label = label if type(label) is str else str(position)
            if isinstance(child, list | tuple | Call):  # the text in a vocabulary may be long
                check_name(label := f"{path}.{label}" if path else label)
            self.visit(child, label, depth + 1)

    def _tensor(self, call: Call, what: str) -> Array:
        match call.args[:8]:
            case (Call(name, source), offset, shape, strides, *rest) if name == PERSISTENT:
                key, dtype, start = storage_of(source)
            case _:
                raise ValueError(f"the tensor {what} is corrupt")
        if self._storages is None:
            raise ValueError("it is only the pickle of a PyTorch file; give the whole file")
        for extra in rest[2:]:  # after `requires_grad` and the hooks
            if isinstance(extra, Global) and extra.name in _DTYPES:
                dtype = _dtype(_DTYPES[extra.name])
            elif isinstance(extra, Call) and extra.pairs:
                raise ValueError(f"{what} is a lazily negated view; save its resolve_neg()")
        if key not in self._buffers:
            self._buffers[key] = bytearray(self._storages(key))
        flat = elements_of(self._buffers[key], dtype)[start:]
        if isinstance(shape, Call) and shape.name == "torch.Size" and shape.args:
            shape = shape.args[0]
        view = strided(flat, shape, strides, offset, what)
        identity = key, dtype, start + offset, view.shape, view.strides
        return self._made.setdefault(identity, view)

    def _array(self, call: Call, what: str) -> Array | None:
        """None for an array of text."""
        if call in self._made:
            return self._made[call]
        match call.state if call.name == _ARRAY else call.args:
            case (1, shape, Call("numpy.dtype", (str(code), *_), (_, order, *_)), is_f, data):
                is_transposed = is_f == 1
            case (data, Call("numpy.dtype", (str(code), *_), (_, order, *_)), shape, "C" | "F"):
                is_transposed = call.args[-1] == "F"
            case _:
                raise ValueError(f"the array {what} is corrupt")
        if code.startswith(("S", "U")):
            return None
        if not re.fullmatch("b1|[iu][1248]|f[248]", code) or order not in ("<", ">", "|"):
            raise ValueError(
                f"{what} has the type {quoted(code)}; save only arrays of real numbers"
            )
        flat = elements_of(self._bytes(data, what), order + code)
        self._made[call] = shaped(flat, shape, what, is_transposed)
        return self._made[call]

    def _bytes(self, data: Any, what: str) -> bytearray:
        """Protocols before the third, and Python 2, write bytes as text."""
        match data:
            case Call("_codecs.encode", (text, "latin1")):
                data = text
            case Call("builtins.bytes", ()):
                data = b""
        if not isinstance(data, str | bytes | bytearray):
            raise ValueError(f"the values of {what} are corrupt")
        self._allowance.spend(len(data))
        return bytearray(data.encode("latin-1") if isinstance(data, str) else data)


def _dtype(name: str) -> np.dtype[Any]:
    return bfloat16.numpy if name == "bfloat16" else np.dtype(name)
