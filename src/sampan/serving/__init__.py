"""A model of any task behind HTTP. All but this file needs the `serve` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sampan.extras import require

if TYPE_CHECKING:
    from fastapi import FastAPI

    from sampan.tasks import TaskModel

__all__ = ["create_app"]


def create_app(
    model: TaskModel[Any, Any], *, token: str | None = None, local_only: bool = True
) -> FastAPI:
    """The ASGI application that `sampan serve` runs, with the model already compiled.

    With a `token`, clients must send it as `Authorization: Bearer TOKEN`. With `local_only`, they
    must call the server by a loopback name, which keeps other sites' pages from reading it.
    """
    require_extra()
    from sampan.serving.app import build_app

    return build_app(model, token, local_only)


def require_extra() -> None:
    for module in ("fastapi", "python_multipart", "uvicorn"):
        require(module, "serve", "serving")
