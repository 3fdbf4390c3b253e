"""A pickle as inert data.

`pickle.Unpickler` calls and hashes what a file tells it to, and sizes its memo by the file's word.
This machine imports, calls, hashes and copies nothing: a call stays a `Call` and a dict a list of
pairs, for `pickled_arrays` to interpret. So its work and memory grow only with the file's length.
"""

from __future__ import annotations

import io
import pickletools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import IO, Any

MAX_INSTRUCTIONS = 2_000_000  # a tensor takes about 30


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


DICT, PERSISTENT = "dict", "persistent"  # the names of calls that instructions of their own make

_INSTRUCTIONS = {info.code.encode("latin-1"): info for info in pickletools.opcodes}
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)[1248]?")
_LITERALS = {info.name for info in pickletools.opcodes if _LITERAL.fullmatch(info.name)}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Unpickler:
    """Reads the pickles in `data` one after another. A global that is not `known` is refused."""

    def __init__(self, data: bytes, known: Collection[str]) -> None:
        self.file = io.BytesIO(data)
        self.persistent_ids: list[tuple[Any, ...]] = []
        self._known = known
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        self._stack, self._below_marks, self._memo = [], [], {}
        for _ in range(MAX_INSTRUCTIONS):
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
            case "TUPLE" | "FROZENSET" | "LIST":
                items = self._marked()
                self._stack.append(items if name == "LIST" else tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._popped(int(name[-1]))))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "APPEND" | "APPENDS" | "ADDITEMS":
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
                stack.append(Call(_checked(function, Global).name, _checked(args, tuple)))
            case "BUILD":
                state = stack.pop()
                _checked(stack[-1], Call).state = state
            case "BINPERSID":
                self.persistent_ids.append(_checked(stack[-1], tuple))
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
        if full not in self._known:
            raise ValueError(
                f"its pickle asks for {full!r}, and Sampan runs no code from a file. Where it was "
                "made, save only dense tensors and plain values: for a whole PyTorch model, "
                "torch.save(model.state_dict(), path), or export it to ONNX"
            )
        return Global(full)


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
