"""The elements of a stored tensor, from the model file or from a file beside it."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from sampan.formats.messages import Message
from sampan.formats.onnx.elements import dtype_numbered
from sampan.formats.onnx.refusals import UnsupportedError, require_room
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.untrusted import quoted, resolved_inside, within

_EXTERNAL = 1
_FIELDS = {dtypes.float32: "float_data", dtypes.float64: "double_data", dtypes.int64: "int64_data"}


class TensorReader:
    """Reads the tensors of one model. Without a folder, it refuses external data."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._taken: dict[tuple[int, int], int] = {}  # bytes, by device and inode

    def read(self, tensor: Message) -> Array:
        with within(f"tensor {quoted(tensor.name)}"):
            return self._read(tensor)

    def _read(self, tensor: Message) -> Array:
        dtype, shape = dtype_numbered(tensor.data_type), tuple(tensor.dims)
        require_room(shape)
        if tensor.HasField("segment"):
            raise UnsupportedError("segments are not supported")
        size = math.prod(shape) * dtype.itemsize
        if tensor.data_location == _EXTERNAL:
            data = self._external({x.key: x.value for x in tensor.external_data}, size)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        elif dtype in _FIELDS:
            data = np.array(getattr(tensor, _FIELDS[dtype]), dtype.numpy).tobytes()
        else:  # the narrower types keep their bits in int32s
            data = np.array(tensor.int32_data, np.int32).astype(f"i{dtype.itemsize}").tobytes()
        if len(data) != size:
            raise ValueError(f"its shape {shape} needs {size} bytes, but it has {len(data)}")
        if dtype is dtypes.bool_:
            return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
        return np.frombuffer(data, dtype.numpy).reshape(shape)

    def _external(self, entries: dict[str, str], size: int) -> bytes:
        location = entries.get("location", "")
        if self._folder is None or not isinstance(location, str):
            raise ValueError(f"its data is in another file, {quoted(location)}")
        numbers = [entries.get("offset", "0"), entries.get("length", str(size))]
        if not all(x.isascii() and x.isdigit() and len(x) < 20 for x in numbers):
            raise ValueError(f"its offset and length, {quoted(numbers)}, must be whole numbers")
        offset, length = map(int, numbers)
        try:
            path = resolved_inside(self._folder, self._folder / location)
            if path is None:
                raise ValueError(f"its data, {quoted(location)}, lies outside the model's folder")
            if not path.is_file():
                raise ValueError(f"its data, {quoted(location)}, is not a file beside the model")
            status = path.stat()
            key = status.st_dev, status.st_ino
            self._taken[key] = self._taken.get(key, 0) + length
            if max(offset + length, self._taken[key]) > status.st_size:
                raise ValueError(
                    f"{quoted(location)} is too short for the tensors said to be in it"
                )
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except (OSError, RuntimeError) as error:  # the latter for a loop of links
            raise ValueError(f"cannot read its data, {quoted(location)}: {quoted(error)}") from None
