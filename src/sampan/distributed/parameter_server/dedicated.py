"""Ranks that run `sampan pserver` rather than the job's own program, and only ever serve."""

from __future__ import annotations

import atexit
import os
import signal

from sampan.distributed import joining
from sampan.distributed.group import Group
from sampan.distributed.link import Link
from sampan.distributed.parameter_server.messages import send
from sampan.distributed.parameter_server.server import serve

link: Link | None = None  # the program's ranks and then these, if the job has any

_USAGE = "pserver is one part of a job, as in: mpiexec -n 4 python train.py : -n 2 sampan pserver"


def run_server() -> None:
    """Serve one call of `fit` after another, until the program ends."""
    joining.is_server = True
    joining.world()
    if link is None:
        raise ValueError(_USAGE)
    for number in (signal.SIGINT, signal.SIGTERM):  # the workers need the servers to save
        signal.signal(number, signal.SIG_IGN)
    while serve(link):
        pass


def set_apart(everyone: Group, are_servers: list[bool]) -> Group:
    """The ranks that run the same program as this one, wherever the launcher has put them."""
    global link
    if all(are_servers):
        raise ValueError(_USAGE)
    is_server = are_servers[everyone.rank]
    link = Link(everyone.communicator.Split(0, int(is_server)))
    if link.rank == 0:
        atexit.register(_dismiss, link, range(are_servers.count(False), link.size), os.getpid())
    return link.split(int(is_server))


def _dismiss(link: Link, servers: range, process: int) -> None:
    if os.getpid() == process:  # a forked child is no rank
        send(link, {"kind": "exit"}, *servers)
