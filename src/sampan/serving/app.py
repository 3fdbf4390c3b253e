"""The routes."""

from __future__ import annotations

import asyncio
import functools
import html
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.concurrency import run_in_threadpool

import sampan
from sampan.serving import limits, openapi
from sampan.serving.bodies import Bodies, read_json, read_upload
from sampan.serving.guard import Guard, reply_to, require_usable
from sampan.serving.limits import RefusalError
from sampan.serving.service import Batcher, Generation, Job, Service
from sampan.tasks import TaskModel
from sampan.tasks.interface import TooLargeError, require_at_most
from sampan.tasks.predict import to_json

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/answers.js": ("answers.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_QUICK_BYTES = 1 << 16  # a larger body is read on another thread, so as not to hold up the rest
_SINGA_TOP_K = 5
# What a model raises when it cannot take an input
_INPUT_ERRORS = (ValueError, IndexError, ArithmeticError, ImportError)


def build_app(model: TaskModel[Any, Any], token: str | None, local_only: bool) -> FastAPI:
    require_usable(token)
    service = Service(model)
    service.warm_up()
    routes, interface = _Routes(service), service.interface

    app = FastAPI(title=f"Sampan: {model.task}", version=sampan.__version__, openapi_url=None)
    app.add_middleware(Guard, token=token, local_only=local_only, open_paths={"/health", *_PAGE})
    app.exception_handler(RefusalError)(_refuse)
    app.exception_handler(TooLargeError)(_refuse_as_too_large)
    app.post("/predict", **openapi.predict(service))(routes.predict)
    if interface.generate:
        app.post("/generate", **openapi.generate())(routes.generate)
    if interface.labels_images:
        app.post("/api", response_class=HTMLResponse, **openapi.upload())(routes.label_upload)
    app.get("/health", openapi_extra={"security": []})(routes.health)
    app.head("/health", include_in_schema=False)(routes.health)
    app.get("/model")(routes.describe)

    files = {"/openapi.json": (openapi.document(app, service, bool(token)), "application/json")}
    for path, (name, kind) in _PAGE.items():
        files[path] = resources.files(__package__).joinpath("page", name).read_bytes(), kind
    for path, (content, kind) in files.items():
        app.add_route(path, _constant(content, kind), include_in_schema=False)
    return app


class _Routes:
    """Each route's docstring is its description in OpenAPI."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._bodies = Bodies(service.interface.max_bytes)
        self._batcher = Batcher()

    async def predict(self, request: Request) -> Response:
        """An output for each input, in order, as `sampan predict --json` gives it."""

        def read(body: bytes) -> Job:
            options = dict(read_json(body, self._service.request))
            return self._job(options.pop("inputs"), options)

        async with self._bodies.received(request) as body:
            job = read(body) if len(body) < _QUICK_BYTES else await run_in_threadpool(read, body)
            return _as_json({"outputs": await self._outputs(request, job)})

    async def generate(self, request: Request) -> Response:
        """The prompt with new text after it, as `sampan generate` gives it."""
        generate = self._service.interface.generate
        assert generate is not None
        async with self._bodies.received(request) as body:
            wanted = read_json(body, Generation)
            require_at_most(limits.MAX_GENERATED, wanted.length, "tokens to generate")
            job = Job(lambda _: [generate(**dict(wanted))], [wanted], key=object())
            (text,) = await self._outputs(request, job)
            return _as_json({"text": text})

    async def label_upload(self, request: Request) -> Response:
        """The five likeliest classes of an image, as Apache SINGA's clients expect them."""
        async with self._bodies.received(request) as body:
            image = await read_upload(request.headers, body)
            job = await run_in_threadpool(self._job, [image], {"top_k": _SINGA_TOP_K})
            (output,) = await self._outputs(request, job)
        shares = output["probabilities"].items()
        return HTMLResponse(_encoded("".join(f"{html.escape(x)}:{p:f} <br/>" for x, p in shares)))

    async def health(self) -> dict[str, str | int]:
        """That the server is up, and how many requests wait for the model. It needs no token."""
        return {"status": "ok", "waiting": self._batcher.waiting}

    async def describe(self) -> Response:
        """The model's task, and the form that the page shows for it."""
        return _as_json(self._service.describe())

    def _job(self, inputs: list[Any], options: dict[str, Any]) -> Job:
        try:
            checked = self._service.check(inputs, **options)
        except _INPUT_ERRORS as error:
            raise RefusalError(422, str(error)) from None
        function = functools.partial(self._service.run, **options)
        key = tuple(options.items()) if self._service.interface.shares_batches else object()
        return Job(function, checked, key)

    async def _outputs(self, request: Request, job: Job) -> list[Any]:
        """The job is dropped if its client leaves before the model takes it."""
        queued = self._batcher.submit(job)
        outputs = asyncio.wrap_future(queued)
        leaving = asyncio.ensure_future(_departure(request))
        try:
            either: list[asyncio.Future[Any]] = [outputs, leaving]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not outputs.done():
                raise RefusalError(408, "the client left")
            return outputs.result()
        except _INPUT_ERRORS as error:
            raise RefusalError(422, str(error)) from None
        except MemoryError:
            raise RefusalError(413, "the model ran out of memory; send less at once") from None
        finally:
            for future in (queued, outputs, leaving):
                future.cancel()


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _refuse(request: Request, refusal: RefusalError) -> Response:
    return reply_to(refusal)


async def _refuse_as_too_large(request: Request, error: TooLargeError) -> Response:
    return reply_to(RefusalError(413, str(error)))


def _constant(content: bytes, kind: str) -> Callable[[Request], Awaitable[Response]]:
    async def reply(request: Request) -> Response:
        return Response(content, media_type=kind)

    return reply


def _as_json(value: Any) -> Response:
    return Response(_encoded(to_json(value)), media_type="application/json")


def _encoded(text: str) -> bytes:
    """A label that came from a folder's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace")
