"""`read_weights`: a file's format from its contents, and its arrays as tensors."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sampan.activity import Activity, doing
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import from_numpy
from sampan.data.archives import Archive
from sampan.formats.snapshot import read_safetensors
from sampan.formats.weights import paddle, pytorch, singa
from sampan.formats.weights.binary import Allowance, Arrays, read_npz
from sampan.ir.node import Array
from sampan.untrusted import within

_WIDENED = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(d", b"(l", b"}q", b"]q")
_PICKLED_GLOBALS = (b"ccollections\n", b"ccopy_reg\n", b"cnumpy")  # protocols 0 and 1
_HEAD = 512  # bytes that are enough to tell the format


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
    if head.startswith(singa.KEYED_RECORD):
        return "SINGA", "SINGA snapshot", singa.read_snapshot(path.read_bytes())
    if head.startswith(b"PK\x03\x04"):
        with path.open("rb") as file:
            return _read_zip(Archive(file, allowance.spend), allowance)
    if pytorch.LEGACY_MAGIC.to_bytes(10, "little") in head[:32]:
        return "PyTorch", "PyTorch legacy", pytorch.read_legacy(path.read_bytes(), allowance)
    if head.startswith(_PICKLES + _PICKLED_GLOBALS):
        return "SINGA", "SINGA pickle", singa.read_pickle(path.read_bytes(), allowance)
    raise ValueError(_what_else(head))


def _read_zip(archive: Archive, allowance: Allowance) -> tuple[str, str, Arrays]:
    if singa.STATES in archive.names:
        return "SINGA", "SINGA states", singa.read_states(archive, allowance)
    if pickles := [x for x in archive.names if x.partition("/")[2] == "data.pkl"]:
        return "PyTorch", "PyTorch zip", pytorch.read_zip(archive, pickles[0], allowance)
    if all(name.endswith(".npy") for name in archive.names):
        return "PyTorch", "NumPy .npz", read_npz(archive)
    raise ValueError("it is a zip file, but not PyTorch's, SINGA's or NumPy's; unpack it")


def _what_else(head: bytes) -> str:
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
        np.require(array.transpose(order), _WIDENED.get(name, name), ["C", "W", "A"])
    )
    return tensor if order == sorted(order) else tensor.permute(np.argsort(order).tolist())
