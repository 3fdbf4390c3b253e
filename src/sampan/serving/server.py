"""Listening on a port until a signal says to stop."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import io
import logging
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from PIL import _imaging
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sampan import tasks
from sampan.serving import limits
from sampan.serving.app import build_app
from sampan.serving.connections import Server
from sampan.serving.guard import is_loopback, reply_to, require_usable
from sampan.serving.limits import RefusalError


def serve(path: Path, host: str, port: int, token: str | None, device: str) -> None:
    """The port is taken first, so that nobody waits for a model to learn that it is in use."""
    require_usable(token)
    # uvicorn handles both signals while it runs, and raises them again when it has finished.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), _listening(host, port) as listener:
            address, port = listener.getsockname()[:2]
            is_local = is_loopback(address)
            if not is_local and token is None:
                warnings.warn(
                    f"anyone who can reach {address} can use the model; "
                    "to require a token, set SAMPAN_TOKEN",
                    stacklevel=1,
                )
            model = tasks.load(path, device)
            app = _stopping_quietly(build_app(model, token, local_only=is_local))
            name = f"[{address}]" if ":" in address else address
            print(f"serving a {model.task} model at http://{name}:{port}", file=sys.stderr)
            with _sparing_the_log():
                Server(app, listener).run()
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def _sparing_the_log() -> Iterator[None]:
    """The parsers do not report bad input, of which its sender is told. All else is throttled."""
    logging.getLogger("python_multipart").addHandler(logging.NullHandler())
    logging.getLogger("PIL").addHandler(logging.NullHandler())
    with contextlib.suppress(OSError, AttributeError):  # where Pillow does not expose its libtiff
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)
    with warnings.catch_warnings(), contextlib.redirect_stderr(_Throttled(sys.stderr)):
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


class _Throttled(io.TextIOBase):
    """Passes on at most `MAX_LOG_LINES` a minute."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lines, self._minute_began = 0, time.monotonic()

    def write(self, text: str) -> int:
        if time.monotonic() - self._minute_began >= 60:
            self._lines, self._minute_began = 0, time.monotonic()
        if self._lines < limits.MAX_LOG_LINES:
            self._stream.write(text)
            self._lines += text.count("\n")
            if self._lines >= limits.MAX_LOG_LINES:
                self._stream.write("sampan: further messages are left out for up to a minute\n")
        return len(text)


def _stopping_quietly(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels the requests that outlast the grace, and would call that a crash."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await app(scope, receive, noting)
        except asyncio.CancelledError:
            if not has_begun:
                await reply_to(RefusalError(503, "the server is stopping"))(scope, receive, send)

    return answer


def _listening(host: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as stack:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            # IPv4 if the name has both, since more clients try it.
            family, kind, _, _, address = min(found, key=lambda each: each[0])
            # Unless the protocol is named, asyncio leaves Nagle's delay of 40 ms on.
            listener = stack.enter_context(socket.socket(family, kind, socket.IPPROTO_TCP))
            if os.name == "posix":  # elsewhere this would let two servers share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise OSError(
                f"cannot listen on {host}, port {port}: {reason}; choose another --port or --host"
            ) from None
        stack.pop_all()
        return listener
