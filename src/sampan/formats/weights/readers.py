"""`read_weights`: a file's format from its contents, and its arrays as tensors.

PyTorch's and Apache SINGA's formats are read here, and Paddle's in `paddle.py`.
"""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sampan.activity import Activity, doing
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import from_numpy
from sampan.data.archives import Archive
from sampan.formats.protobuf import Schema
from sampan.formats.snapshot import read_safetensors
from sampan.formats.weights import paddle
from sampan.formats.weights.binary import (
    Allowance,
    Arrays,
    Cursor,
    add,
    elements_of,
    read_npz,
    shaped,
    strided,
)
from sampan.formats.weights.pickles import KNOWN, Storages, Unpickler, find_arrays, storage_of
from sampan.ir.node import Array
from sampan.untrusted import quoted, within

WIDENED = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(d", b"(l", b"}q", b"]q")
_PICKLED_GLOBALS = (b"ccollections\n", b"ccopy_reg\n", b"cnumpy")  # protocols 0 and 1
_HEAD = 512  # bytes that are enough to tell the format

PYTORCH_MAGIC = 0x1950A86A20F9469CFC6C  # all that a legacy file's first pickle holds

_SINGA_RECORD = b"sg\x01\x00"
_SINGA_STATES = "tensor_dict.npz"  # the member of a `save_states` file that has the arrays
_SINGA_VERSION = "SINGA_VERSION"

# Packed floats are declared as their bytes, which NumPy reads without a Python object for each.
_SINGA_SCHEMA = Schema(
    {
        "TensorProto": """1 shape uint32[], 2 type int32, 3 strides int32[],
            4 floats bytes[], 5 doubles bytes[], 6 integers int32[]"""
    }
)
_FLOAT32, _INT32, _FLOAT64 = 0, 2, 4


class Weights(NamedTuple):
    system: str  # whose names and layouts: "SINGA", "Paddle" or "PyTorch", which are also Sampan's
    format: str
    tensors: dict[str, Tensor]


@doing(Activity.STORING)
def read_weights(path: str | Path) -> dict[str, Tensor]:
    """The tensors in a file of SINGA, Paddle, PyTorch, safetensors or NumPy, as it names them.

    No code from the file runs. A file that is damaged, or that needs code, is a ValueError.
    """
    return open_weights(path).tensors


def open_weights(path: str | Path) -> Weights:
    path = _located(Path(path))
    head = b""
    if not path.is_dir():
        with path.open("rb") as file:
            head = file.read(_HEAD)
    if head[4:9] == b"\0\0\0\0{":  # after the length of a header
        tensors, metadata = read_safetensors(path)
        return Weights("PyTorch", "safetensors" if metadata is None else "Sampan snapshot", tensors)
    with within(f"cannot read {path}"):
        files = path.iterdir() if path.is_dir() else [path]
        allowance = Allowance(sum(x.stat().st_size for x in files if x.is_file()))
        system, kind, arrays = _read(path, head, allowance)
        if not arrays:
            raise ValueError("it holds no tensors")
        return Weights(system, kind, _tensors(arrays, allowance))


def _located(path: Path) -> Path:
    """SINGA names its files by a prefix, and keeps a description beside each snapshot."""
    if path.exists() and path.suffix != ".desc":
        return path
    prefix = str(path).removesuffix(".desc")
    for suffix in (".bin", ".model", ".pickle"):
        if Path(prefix + suffix).is_file():
            return Path(prefix + suffix)
    missing = f"{prefix}.bin" if path.exists() else str(path)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), missing)


def _read(path: Path, head: bytes, allowance: Allowance) -> tuple[str, str, Arrays]:
    if path.is_dir():
        return "Paddle", "Paddle pass directory", paddle.read_directory(path)
    if head[4:9] == b"\0\0\0\0\x0a":  # after the length of a config, its first field
        return "Paddle", "Paddle merged model", paddle.read_merged(path.read_bytes())
    if head.startswith(paddle.HEADERS):
        arrays = paddle.read_parameter(path.read_bytes(), paddle.name_of(path))
        return "Paddle", "Paddle parameter", arrays
    if paddle.TEXT_HEADER.match(head):
        arrays = paddle.read_text(path.read_bytes(), paddle.name_of(path).removesuffix(".txt"))
        return "Paddle", "Paddle text embedding", arrays
    if head.startswith(_SINGA_RECORD):
        return "SINGA", "SINGA snapshot", _read_singa_snapshot(path.read_bytes())
    if head.startswith(b"PK\x03\x04"):
        with path.open("rb") as file:
            return _read_zip(Archive(file, allowance.spend), allowance)
    if is_pytorch_legacy(head):
        return "PyTorch", "PyTorch legacy", pytorch_legacy(path.read_bytes()).arrays(allowance)
    if head.startswith(_PICKLES + _PICKLED_GLOBALS):
        root = Unpickler(path.read_bytes(), KNOWN).load()
        return "SINGA", "SINGA pickle", find_arrays(root, allowance)
    raise ValueError(what_else(head))


def _read_zip(archive: Archive, allowance: Allowance) -> tuple[str, str, Arrays]:
    if _SINGA_STATES in archive.names:
        return "SINGA", "SINGA states", _read_singa_states(archive, allowance)
    if parts := pytorch_zip(archive):
        return "PyTorch", "PyTorch zip", parts.arrays(allowance)
    if all(name.endswith(".npy") for name in archive.names):
        return "PyTorch", "NumPy .npz", read_npz(archive)
    raise ValueError("it is a zip file, but not PyTorch's, SINGA's or NumPy's; unpack it")


def what_else(head: bytes) -> str:
    if not head:
        return "it is empty"
    if head.startswith(b"version https://git-lfs"):
        return "it is only a Git LFS pointer; fetch the file with `git lfs pull`"
    if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar":
        return (
            "it is a tar or gzip file; unpack it, or if an early PyTorch wrote it, "
            "load and save it with a later one"
        )
    unknown = "it is in none of the formats of SINGA, Paddle, PyTorch, safetensors or .npz"
    if b"\0" in head:
        return unknown
    return f"{unknown}; as text, only Paddle's embeddings are read, which start with 0,4,COUNT"


def _tensors(arrays: Arrays, allowance: Allowance) -> dict[str, Tensor]:
    """Names of one array get one tensor."""
    distinct = {id(array): array for array in arrays.values()}
    allowance.spend(sum(array.nbytes for array in distinct.values()))
    tensors = {key: _tensor(array) for key, array in distinct.items()}
    return {name: tensors[id(array)] for name, array in arrays.items()}


def _tensor(array: Array) -> Tensor:
    """It shares the array's memory if that has no gaps, so views of one storage stay views."""
    name = array.dtype.name
    if name == "uint64":
        array, name = array.astype(np.int64), "int64"  # the bits of a random generator's state
    elif name == "bool":
        array = array if (array.view(np.uint8) <= 1).all() else array.view(np.uint8) != 0
    elif name == "float128":
        raise ValueError("it holds long doubles; save them as float64")
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous:
        order = sorted(order)
    tensor = from_numpy(
        np.require(array.transpose(order), WIDENED.get(name, name), ["C", "W", "A"])
    )
    return tensor if order == sorted(order) else tensor.permute(np.argsort(order).tolist())


class PyTorchParts(NamedTuple):
    """What a file of PyTorch's holds, in either of its formats."""

    pickle: bytes
    storages: Storages
    unread: int = 0  # bytes at the end, which may be another legacy file

    def arrays(self, allowance: Allowance) -> Arrays:
        return find_arrays(Unpickler(self.pickle, KNOWN).load(), allowance, self.storages)


def pytorch_zip(archive: Archive) -> PyTorchParts | None:
    """As since PyTorch 1.6: the pickle is FOLDER/data.pkl, and each storage FOLDER/data/KEY."""
    pickle = next((x for x in archive.names if x.partition("/")[2] == "data.pkl"), None)
    if pickle is None:
        return None
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.names:
        raise ValueError(
            "it is a TorchScript program, and Sampan runs no code from a file; "
            "save torch.jit.load(path).state_dict(), or export the model to ONNX"
        )
    if f"{folder}byteorder" in archive.names and archive.read(f"{folder}byteorder") != b"little":
        raise ValueError("it is from a big-endian machine; load and save it with PyTorch here")
    return PyTorchParts(archive.read(pickle), lambda key: archive.read(f"{folder}data/{key}"))


def is_pytorch_legacy(head: bytes) -> bool:
    return PYTORCH_MAGIC.to_bytes(10, "little") in head[:32]


def pytorch_legacy(data: bytes, known: Collection[str] | None = KNOWN) -> PyTorchParts:
    """As before PyTorch 1.6: five pickles, and then each storage after a count of its elements."""
    unpickler = Unpickler(data, known)
    _magic, _version, _machine = (unpickler.load() for _ in range(3))
    start = unpickler.file.tell()
    unpickler.load()
    pickle, keys = data[start : unpickler.file.tell()], unpickler.load()
    dtypes = {key: dtype for key, dtype, _ in map(storage_of, unpickler.persistent_ids)}
    is_listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not is_listed or set(keys) != set(dtypes):
        raise ValueError("its list of storages is corrupt")
    cursor, storages = Cursor(data, unpickler.file.tell()), {}
    for key in keys:
        (count,) = cursor.numbers("Q", "the size of a storage")
        storages[key] = cursor.take(count * dtypes[key].itemsize, "a storage")
    return PyTorchParts(pickle, storages.__getitem__, cursor.left)


def _read_singa_snapshot(data: bytes) -> Arrays:
    cursor = Cursor(data)
    arrays: Arrays = {}
    while cursor.left:
        if cursor.take(len(_SINGA_RECORD), "a record") != _SINGA_RECORD:
            raise ValueError(f"it is corrupt after its first {len(arrays)} tensors")
        name = bytes(cursor.sized("a name")).decode(errors="replace")
        what = quoted(name)
        value = cursor.sized(what)
        if name != _SINGA_VERSION:
            add(arrays, name, _singa_tensor(value, what))
    return arrays


def _read_singa_states(archive: Archive, allowance: Allowance) -> Arrays:
    return read_npz(Archive(io.BytesIO(archive.read(_SINGA_STATES)), allowance.spend))


def _singa_tensor(data: memoryview, what: str) -> Array:
    proto = _SINGA_SCHEMA.from_bytes("TensorProto", data, what)
    if proto.type == _INT32:
        flat: Array = np.array(proto.integers, np.int32)
    elif proto.type in (_FLOAT32, _FLOAT64):
        dtype, parts = ("<f4", proto.floats) if proto.type == _FLOAT32 else ("<f8", proto.doubles)
        flat = elements_of(b"".join(parts), dtype)
    else:
        raise ValueError(f"{what} has the type {proto.type}, which SINGA cannot write")
    shape, strides = list(proto.shape), list(proto.strides)
    if not shape and not flat.size:
        return flat  # a tensor that was never given a shape
    # Until SINGA 1.2 the field of the strides was one flag.
    array = shaped(flat, shape, what, is_transposed=strides == [1])
    return strided(flat, shape, strides, 0, what) if len(strides) > 1 else array
