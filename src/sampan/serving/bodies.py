"""Receiving a request's body within the limits, and reading it as JSON or as a form."""

from __future__ import annotations

import asyncio
import codecs
import reprlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from sampan.serving import limits
from sampan.serving.limits import RefusalError
from sampan.tasks.interface import MAX_VALUES, require_at_most
from sampan.validation import place_of

M = TypeVar("M", bound=BaseModel)

_MOST_FAULTS_TOLD = 3
MAX_FORM_PARTS = 8
_TOO_LARGE = ("too_long", "string_too_long")  # kinds of pydantic's errors
_HOW_TO_UPLOAD = "send one file in the multipart field 'image', as in: curl -F image=@photo.jpg"


class Bodies:
    """Counts the bytes of the requests that are under way, so that many cannot fill the memory."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held = 0

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[bytes]:
        declared = request.headers.get("content-length", "")
        self._require_small(float(declared) if declared.isdecimal() else 0)
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(limits.MAX_BODY_SECONDS):
                    async for chunk in request.stream():
                        size += len(chunk)
                        self._held += len(chunk)
                        self._require_small(size)
                        if self._held > limits.MAX_HELD_BYTES:
                            raise RefusalError(503, "too many large requests are under way")
                        chunks.append(chunk)
            except (TimeoutError, ClientDisconnect):
                message = f"the body did not arrive within {limits.MAX_BODY_SECONDS} seconds"
                raise RefusalError(408, message) from None
            body = b"".join(chunks)
            chunks.clear()  # or the body would be held twice until it is answered
            yield body
        finally:
            self._held -= size

    def _require_small(self, size: float) -> None:
        if size > self._max_bytes:
            raise RefusalError(413, f"the body is larger than the limit, {self._max_bytes:,} bytes")


def read_json(body: bytes, schema: type[M]) -> M:
    # Counted before parsing, since a value of two bytes becomes an object of up to sixty.
    require_at_most(MAX_VALUES, sum(map(body.count, (b",", b"[", b"{"))), "JSON values")
    try:
        values = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RefusalError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(values, dict):
        names = ", ".join(schema.model_fields)
        raise RefusalError(422, f"the body must be a JSON object; its fields are: {names}")
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_context=False)
        status = 413 if any(fault["type"] in _TOO_LARGE for fault in faults) else 422
        told = [_described(fault, schema) for fault in faults[:_MOST_FAULTS_TOLD]]
        raise RefusalError(status, "; ".join(told)) from None


def _described(fault: ErrorDetails, schema: type[BaseModel]) -> str:
    place = place_of(fault["loc"]) or "the body"
    if fault["type"] == "missing":
        return f"{place} is missing"
    if fault["type"] == "extra_forbidden":
        others = f" (there are: {', '.join(schema.model_fields)})" if len(fault["loc"]) == 1 else ""
        return f"there is no field {place}{others}"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message[:1].lower()}{message[1:]} (got {reprlib.repr(fault['input'])})"


async def read_upload(headers: Headers, body: bytes) -> bytes:
    """The file in the field "image". Its name and its declared type play no part."""

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RefusalError(400, f"the body is not multipart/form-data; {_HOW_TO_UPLOAD}")
    parser = MultiPartParser(headers, whole(), max_files=MAX_FORM_PARTS, max_fields=MAX_FORM_PARTS)
    parser.spool_max_size = len(body)  # so that nothing is written to disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise RefusalError(400, f"the form is malformed ({error!s:.200})") from None
    try:
        match form.multi_items():
            case [("image", UploadFile() as file)]:
                return await file.read()
        raise RefusalError(422, _HOW_TO_UPLOAD)
    finally:
        await form.close()
