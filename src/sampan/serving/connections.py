"""Accepting connections, and closing those whose clients keep the server waiting.

uvicorn limits only the silence after an answer, until the next byte, and asyncio accepts
connections until the process has no descriptors left.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import re
import socket
import time
import warnings
from typing import Any, cast

import h11
import uvicorn
from h11 import _abnf, _readers
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from sampan.serving import limits

_GRACE_SECONDS = 10  # for the requests that are under way at a signal
_TURN_SECONDS = 1.0  # that a client has for sending its request, however many want its place
_POLL_SECONDS = 0.02  # while there is no room
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    b'{"detail": "the request is not HTTP/1.1, or its header is too long"}'
)


class Connection(H11Protocol):
    """Its client has `MAX_IDLE_SECONDS` for a turn, however it spreads its bytes over them.

    A turn begins with the connection, after a request's header, and after an answer.
    """

    _timer: asyncio.TimerHandle | None = None

    @property
    def unsent(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def awaits_client(self) -> bool:
        is_asking = self.conn.their_state in (h11.IDLE, h11.SEND_BODY, h11.ERROR)
        return is_asking or self.unsent > 0 or self.cycle.response_complete

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.last_heard = time.monotonic()
        self._begin_turn()

    def data_received(self, data: bytes) -> None:
        self.last_heard, earlier = time.monotonic(), self.cycle
        super().data_received(data)
        if self.cycle is not earlier:
            self._begin_turn()

    def on_response_complete(self) -> None:
        self.last_heard = time.monotonic()  # the wait for the model was not the client's silence
        self._begin_turn()
        if self.unsent:
            self._drop_unread_answers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._timer, self.timeout_keep_alive_task):  # uvicorn's outlives a reset
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own logs a traceback if the request is also answered, before or afterwards."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.write(_BAD_REQUEST)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def _begin_turn(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.turn_began = time.monotonic()
        self._timer = self.loop.call_later(limits.MAX_IDLE_SECONDS, self._end_turn, self.unsent)

    def _end_turn(self, unsent_before: int) -> None:
        is_reading = 0 < self.unsent < unsent_before
        if is_reading or not self.awaits_client:
            self._begin_turn()
        else:
            self.transport.abort()  # `close` would wait until the client had read everything

    def _drop_unread_answers(self) -> None:
        """Those of other connections, the oldest first, while they fill too much memory."""
        others = [x for x in cast("set[Connection]", self.connections) - {self} if x.unsent]
        held = 0
        for other in sorted(others, key=lambda x: x.turn_began, reverse=True):
            held += other.unsent
            if held > limits.MAX_UNREAD_BYTES:
                other.transport.abort()


class Server(uvicorn.Server):
    """It accepts connections by itself, each once there is room for it."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        # The parser and the loop are named, or uvicorn would take whichever others are installed.
        config = uvicorn.Config(
            app,
            http=Connection,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=limits.MAX_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener
        self._connections = cast("set[Connection]", self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _parse_in_linear_time()
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._listener.listen(self.config.backlog)
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._accepting
        await super().shutdown([self._listener])

    async def _accept(self) -> None:
        loop, most, has_warned = asyncio.get_running_loop(), _most_connections(), False
        while True:
            try:
                with contextlib.ExitStack() as unless_connected:
                    client, _ = await loop.sock_accept(self._listener)
                    unless_connected.enter_context(client)
                    while len(self._connections) >= most:
                        await self._make_room()
                    await loop.connect_accepted_socket(self._connection, client)
                    unless_connected.pop_all()
            except OSError as error:
                if error.errno not in _EXHAUSTED:  # most often, the client has already left
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                if not has_warned:
                    message = f"new connections must wait: {error.strerror}; see `ulimit -n`"
                    warnings.warn(message, stacklevel=1)
                    has_warned = True
                await self._make_room()

    async def _make_room(self) -> None:
        """Close the connection that has been silent longest, or else wait a moment."""
        waiting = (x for x in self._connections if x.awaits_client)
        quietest = min(waiting, key=lambda x: x.last_heard, default=None)
        if quietest and time.monotonic() - quietest.turn_began >= _TURN_SECONDS:
            quietest.transport.abort()
            await asyncio.sleep(0)  # in which the loop closes it
        else:
            await asyncio.sleep(_POLL_SECONDS)

    def _connection(self) -> Connection:
        return Connection(self.config, self.server_state, app_state={})


def _most_connections() -> int:
    """Half of the process's descriptors stay free, for the compiler and for imports."""
    descriptors = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else -1
    if descriptors < 0:  # there is no limit
        return limits.MAX_CONNECTIONS
    return min(limits.MAX_CONNECTIONS, descriptors // 2)


def _parse_in_linear_time() -> None:
    """Make two of h11's patterns possessive.

    They try every way to divide a run of blanks in a malformed line, which takes a second for
    16 kB and minutes for as much as one read can bring.
    """
    header = _abnf.header_field.replace(r":[ \t]*", r":[ \t]*+")
    chunk = _abnf.chunk_header.replace(";.*", r";[^\r\n]*+")
    _readers.header_field_re = re.compile(header.encode())
    _readers.chunk_header_re = re.compile(chunk.encode())
