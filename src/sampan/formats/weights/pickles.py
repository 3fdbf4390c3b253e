"""The NumPy arrays and PyTorch tensors in a pickle, which is read as inert data.

`pickle.Unpickler` calls and hashes what a file tells it to, and sizes its memo by the file's word.
The one here imports, calls, hashes and copies nothing: a call stays a `Call` and a dict a list of
pairs, for `find_arrays` to interpret. So its work and memory grow only with the file's length.
"""

from __future__ import annotations

import io
import pickletools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import IO, Any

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
from sampan.ir.dtypes import bfloat16
from sampan.ir.node import Array
from sampan.untrusted import quoted

MAX_INSTRUCTIONS = 2_000_000  # a tensor takes about 30
MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # a container counts again wherever it is referred to

DICT, PERSISTENT = "dict", "persistent"  # the names of calls that instructions of their own make

_INSTRUCTIONS = {info.code.encode("latin-1"): info for info in pickletools.opcodes}
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)[1248]?")
_LITERALS = {info.name for info in pickletools.opcodes if _LITERAL.fullmatch(info.name)}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


STORAGES = {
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
STORAGES |= {name.replace("torch.", "torch.cuda."): x for name, x in STORAGES.items()}
_DTYPES = {f"torch.{x}": x for x in [*STORAGES.values(), "uint16", "uint32", "uint64"]}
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
KNOWN = {*STORAGES, *_DTYPES, *_TENSORS, *_PARAMETERS, _WITH_ATTRIBUTES, _ARRAY, _BUFFER}
KNOWN |= _MAPPINGS | _NAMESPACES | _OTHERS

Storages = Callable[[str], bytes | memoryview]  # a storage's bytes by its key


@dataclass(frozen=True, slots=True)
class Global:
    name: str  # with its module


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """What would have made an object, and what would then have been put into it."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    is_new: bool = False  # whether it is a class's `__new__`, and not the class, that is called


class Unpickler:
    """Reads the pickles in `data` one after another. A global that is not `known` is refused.

    Without `known`, the caller judges the globals, and only the length of `data` limits the work.
    """

    def __init__(self, data: bytes, known: Collection[str] | None) -> None:
        self._most_instructions = len(data) + 1 if known is None else MAX_INSTRUCTIONS
        self.file = io.BytesIO(data)
        self.persistent_ids: list[tuple[Any, ...]] = []
        self._known = known
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        self._stack, self._below_marks, self._memo = [], [], {}
        for _ in range(self._most_instructions):
            start = self.file.tell()
            try:
                name, argument = self._next()
                if name == "STOP":
                    return self._stack.pop()
                self._run(name, argument)
            except (LookupError, _Malformed):
                raise ValueError(f"its pickle is truncated or corrupt at byte {start:,}") from None
        raise ValueError(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")

    def _next(self) -> tuple[str, Any]:
        info = _INSTRUCTIONS[self.file.read(1)]
        if info.arg is None:
            return info.name, None
        try:
            return info.name, _READERS.get(info.name, info.arg.reader)(self.file)
        except (ValueError, OverflowError):
            raise _Malformed from None

    def _run(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "BINPUT" | "LONG_BINPUT" | "PUT" if 0 <= argument < 2**32:
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "TUPLE" | "LIST":
                items = self._marked()
                self._stack.append(items if name == "LIST" else tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._popped(int(name[-1]))))
            case "EMPTY_SET":  # as protocol 2 spells it
                stack.append(Call("builtins.set", ([],)))
            case "ADDITEMS":
                items = self._marked()
                _checked(_checked(self._stack[-1], Call).args[0], list).extend(items)
            case "FROZENSET":
                items = self._marked()
                self._stack.append(Call("builtins.frozenset", (items,)))
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND" | "APPENDS":
                items = self._popped(1) if name == "APPEND" else self._marked()
                _checked(self._stack[-1], list).extend(items)
            case "EMPTY_DICT" | "DICT":
                pairs = _paired(self._marked()) if name == "DICT" else []
                self._stack.append(Call(DICT, pairs=pairs))
            case "SETITEM" | "SETITEMS":
                pairs = _paired(self._popped(2) if name == "SETITEM" else self._marked())
                _checked(self._stack[-1], Call).pairs.extend(pairs)
            case "GLOBAL" | "INST":
                found = self._global(*argument)
                if name == "INST":
                    raise _Malformed  # no known global is a class of Python 2's old style
                stack.append(found)
            case "STACK_GLOBAL":
                stack.append(self._global(*(_checked(x, str) for x in self._popped(2))))
            case "REDUCE" | "NEWOBJ":
                function, args = self._popped(2)
                call = Call(_checked(function, Global).name, _checked(args, tuple))
                call.is_new = name == "NEWOBJ"
                stack.append(call)
            case "BUILD":
                state = stack.pop()
                _checked(stack[-1], Call).state = state
            case "BINPERSID" if _checked(stack[-1], tuple)[0] == "module":
                stack.append(stack.pop()[1])  # a legacy file has a layer's class with its source
            case "BINPERSID":
                self.persistent_ids.append(stack[-1])
                stack.append(Call(PERSISTENT, stack.pop()))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME":
                pass
            case _:
                raise _Malformed

    def _popped(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _global(self, module: str, name: str) -> Global:
        module = module[:100].replace("numpy._core", "numpy.core")  # its name since NumPy 2
        full = f"{module.replace('__builtin__', 'builtins')}.{name[:100]}"
        if self._known is not None and full not in self._known:
            raise ValueError(
                f"its pickle asks for {full!r}, and Sampan runs no code from a file. Where it was "
                "made, save only dense tensors and plain values: for a whole PyTorch model, "
                "torch.save(model.state_dict(), path), or export it to ONNX"
            )
        return Global(full)


def find_arrays(root: Any, allowance: Allowance, storages: Storages | None = None) -> Arrays:
    """`{"model": {"w": x}, "epoch": 3}` gives `{"model.w": x}`. Equal views are one array."""
    search = _Search(allowance, storages)
    search.visit(root, "", 0)
    return search.arrays


def array_from(call: Call, allowance: Allowance) -> Array | None:
    """The NumPy array of numbers that `call` would make. None if it would make anything else."""
    match call:
        case Call("numpy.core.multiarray.scalar", (dtype, data)):
            array = array_from(Call(_BUFFER, (data, dtype, (), "C")), allowance)
            return None if array is None else array[()]
        case Call(name) if name in (_ARRAY, _BUFFER):
            return _Search(allowance, None)._array(call, "a NumPy value")
    return None


def storage_of(persistent_id: tuple[Any, ...]) -> tuple[str, np.dtype[Any], int]:
    """The key of a PyTorch storage, its elements' type, and where it starts if it is a view."""
    match persistent_id[:7]:
        case ("storage", Global(kind), str(key), _, _, *rest) if kind in STORAGES:
            check_name(key)
            match rest:
                case [] | [None]:
                    return key, _dtype(STORAGES[kind]), 0
                case [(_, start, _)]:  # until PyTorch 0.4
                    return key, _dtype(STORAGES[kind]), sizes([start], "a storage")[0]
    raise ValueError("its pickle refers to something other than a storage")


class _Malformed(Exception):
    pass


def _checked(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise _Malformed
    return value


def _paired(items: list[Any]) -> list[tuple[Any, Any]]:
    if len(items) % 2:
        raise _Malformed
    return list(zip(items[::2], items[1::2], strict=True))


def _line(file: IO[bytes]) -> str:
    line = file.readline()
    if not line.endswith(b"\n"):
        raise _Malformed
    return line.decode("latin-1").rstrip("\r\n")


def _two_lines(file: IO[bytes]) -> tuple[str, str]:
    return _line(file), _line(file)


def _old_string(file: IO[bytes]) -> str:
    """Python 2's `str`, which may hold an array's bytes, as Latin-1."""
    line = _line(file)
    has_odd_escape = re.search(r"""\\[^xnrt'"]""", line.replace("\\\\", ""))
    if has_odd_escape or line[0] not in "'\"" or line[0] != line[-1]:
        raise _Malformed
    return line[1:-1].encode("latin-1").decode("unicode_escape")


# Where `pickletools` insists on ASCII, or warns of what it reads
_READERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "STRING": _old_string,
    "GLOBAL": _two_lines,
    "INST": _two_lines,
    "PERSID": _line,
}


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
