"""Who may ask, and the headers that every reply has."""

from __future__ import annotations

import hmac
import ipaddress
import json
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sampan.serving import limits
from sampan.serving.limits import RefusalError

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    b"img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
_HEADERS_OF_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    503: {"Retry-After": str(limits.RETRY_SECONDS)},
}
_HOST = re.compile(r"(?:\[(?P<address>[^\]]*)\]|(?P<name>[^:]*))(?::[0-9]*)?")


class Guard:
    """Middleware that refuses a request by its headers, before any of its body is read."""

    def __init__(
        self, app: ASGIApp, token: str | None, local_only: bool, open_paths: Collection[str]
    ) -> None:
        self._app = app
        self._token = token
        self._local_only = local_only
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *_HEADERS]}
            await send(message)

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (reply_to(refusal) if refusal else self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> RefusalError | None:
        headers = Headers(scope=scope)
        if self._local_only and not _names_loopback(headers.get("host", "localhost")):
            return RefusalError(403, "this server answers only to localhost or a loopback address")
        if scope["method"] == "POST" and headers.get("sec-fetch-site") == "cross-site":
            return RefusalError(403, "pages of other sites may not call this server")
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if self._token is None or path in self._open_paths:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self._token.encode())
        if is_right and scheme.lower() == "bearer":
            return None
        return RefusalError(401, "send the server's token in the header Authorization: Bearer")


def reply_to(refusal: RefusalError) -> Response:
    content, headers = json.dumps({"detail": str(refusal)}), _HEADERS_OF_STATUS.get(refusal.status)
    return Response(content, refusal.status, headers, "application/json")


def require_usable(token: str | None) -> None:
    """An empty one most often comes from a variable that was never set."""
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the token must be one or more ASCII characters, with no spaces")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def _names_loopback(header: str) -> bool:
    found = _HOST.fullmatch(header)
    return found is not None and is_loopback(found["address"] or found["name"] or "")
