"""`Link`: a group whose ranks also send messages to one another."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sampan.distributed.group import Group, Pending, bytes_of, decode, mpi
from sampan.distributed.waiting import wait_for
from sampan.ir.node import Array


class Message(NamedTuple):
    """A message that has arrived, and has yet to be received."""

    source: int
    tag: int
    nbytes: int


class Link(Group):
    """Messages from one rank to another keep their order. Tags are below 32,768."""

    @staticmethod
    def among(group: Group) -> Link:
        """A collective. No other messages of these ranks can be taken for the link's."""
        return Link(group.split(0).communicator)

    def start_send(self, array: Array, to: int, tag: int = 0) -> Pending:
        sent = bytes_of(np.ascontiguousarray(array))
        return Pending(self.communicator.Isend(sent, to, tag), sent)

    def start_receive(self, array: Array, source: int, tag: int = 0) -> Pending:
        return Pending(self.communicator.Irecv(bytes_of(array), source, tag), array)

    def probe(self, source: int | None = None, tag: int | None = None) -> Message | None:
        """The first message that has arrived from `source` with `tag`; None stands for any."""
        status = mpi().Status()
        source = mpi().ANY_SOURCE if source is None else source
        if not self.communicator.Iprobe(source, mpi().ANY_TAG if tag is None else tag, status):
            return None
        return Message(status.Get_source(), status.Get_tag(), status.Get_count(mpi().BYTE))

    def receive_value(self, source: int | None = None, tag: int = 0) -> tuple[int, Any]:
        """The sender and the next JSON value, from `source` or else from anyone."""
        message = wait_for(lambda: self.probe(source, tag))
        text = np.empty(message.nbytes, np.uint8)
        self.start_receive(text, message.source, tag).wait()
        return message.source, decode(text)
