"""Apache SINGA's snapshots, pickles and `save_states` files."""

from __future__ import annotations

import io

import numpy as np

from sampan.data.archives import Archive
from sampan.formats.messages import Schema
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
from sampan.formats.weights.pickled_arrays import KNOWN, find_arrays
from sampan.formats.weights.pickles import Unpickler
from sampan.ir.node import Array
from sampan.untrusted import quoted

KEYED_RECORD = b"sg\x01\x00"
STATES = "tensor_dict.npz"  # the member of a `save_states` file that has the arrays
_VERSION = "SINGA_VERSION"

# Packed floats are declared as their bytes, which NumPy reads without a Python object for each.
_SCHEMA = Schema(
    {
        "TensorProto": """1 shape uint32[], 2 type int32, 3 strides int32[],
            4 floats bytes[], 5 doubles bytes[], 6 integers int32[]"""
    }
)
_FLOAT32, _INT32, _FLOAT64 = 0, 2, 4


def read_snapshot(data: bytes) -> Arrays:
    cursor = Cursor(data)
    arrays: Arrays = {}
    while cursor.left:
        if cursor.take(len(KEYED_RECORD), "a record") != KEYED_RECORD:
            raise ValueError(f"it is corrupt after its first {len(arrays)} tensors")
        name = bytes(cursor.sized("a name")).decode(errors="replace")
        what = quoted(name)
        value = cursor.sized(what)
        if name != _VERSION:
            add(arrays, name, _tensor(value, what))
    return arrays


def read_pickle(data: bytes, allowance: Allowance) -> Arrays:
    return find_arrays(Unpickler(data, KNOWN).load(), allowance)


def read_states(archive: Archive, allowance: Allowance) -> Arrays:
    return read_npz(Archive(io.BytesIO(archive.read(STATES)), allowance.spend))


def _tensor(data: memoryview, what: str) -> Array:
    proto = _SCHEMA.from_bytes("TensorProto", data, what)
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
