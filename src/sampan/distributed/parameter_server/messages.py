"""What workers and servers say to each other: nested values, as JSON and then raw buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sampan.core.tensor.base import adopt_array
from sampan.distributed.group import Pending, encode
from sampan.distributed.link import Link
from sampan.formats.nested import pack, unpack
from sampan.ir import dtypes

_HEADER, _BUFFER = 1, 2  # tags


class Outbox:
    """Messages on their way. Their tensors must not change before `flush`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pending: list[Pending] = []

    def post(self, message: Mapping[str, Any], *ranks: int) -> None:
        tensors, packed = pack(dict(message))
        forms = {name: (x.dtype.name, x.shape) for name, x in tensors.items()}
        header = encode({"forms": forms, "message": packed})
        buffers = [x._array("sending") for x in tensors.values()]
        for rank in ranks:
            self._pending.append(self._link.start_send(header, rank, _HEADER))
            self._pending += [self._link.start_send(x, rank, _BUFFER) for x in buffers]

    def flush(self) -> None:
        while self._pending:
            self._pending.pop().wait()


def send(link: Link, message: Mapping[str, Any], *ranks: int) -> None:
    outbox = Outbox(link)
    outbox.post(message, *ranks)
    outbox.flush()


def receive(link: Link, source: int | None = None) -> tuple[int, dict[str, Any]]:
    """The sender and the next message, from `source` or else from anyone."""
    source, header = link.receive_value(source, _HEADER)
    tensors, pending = {}, []
    for name, (dtype_name, shape) in header["forms"].items():
        dtype = dtypes.BY_NAME[dtype_name]
        buffer = np.empty(shape, dtype.numpy)
        tensors[name] = adopt_array(buffer, dtype)
        pending.append(link.start_receive(buffer, source, _BUFFER))
    for arrival in pending:
        arrival.wait()
    return source, unpack(tensors, header["message"])
