"""The routes' descriptions. FastAPI cannot infer them, since the routes read their own bodies."""

from __future__ import annotations

import json
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, create_model
from pydantic.json_schema import models_json_schema

from sampan.serving.service import Generation, Service

_REFERENCE = "#/components/schemas/{model}"
_REFUSALS = {
    400: "The body is malformed",
    413: "The request is larger than a limit",
    422: "The model cannot take what the body holds",
    503: "The queue is full; try again after the seconds in Retry-After",
}


class Refusal(BaseModel):
    detail: str


class Generated(BaseModel):
    text: str


def predict(service: Service) -> dict[str, Any]:
    output: Any = service.interface.answer
    reply = create_model("Answers", outputs=(list[output], ...))
    return _json_route(service.request, {"inputs": [service.example]}, reply)


def generate() -> dict[str, Any]:
    return _json_route(Generation, {"prompt": "", "length": 200, "seed": 0}, Generated)


def upload() -> dict[str, Any]:
    fields = {"image": {"type": "string", "format": "binary"}}
    schema = {"type": "object", "properties": fields, "required": ["image"]}
    reply = {"content": {"text/html": {"example": "cat:0.900000 <br/>dog:0.100000 <br/>"}}}
    return _route({"multipart/form-data": {"schema": schema}}, reply)


def document(app: FastAPI, service: Service, has_token: bool) -> bytes:
    models: list[type[BaseModel]] = [service.request, Refusal]
    models += [Generation] if service.interface.generate else []
    _, schemas = models_json_schema([(x, "validation") for x in models], ref_template=_REFERENCE)
    whole = app.openapi()
    whole["components"]["schemas"] |= schemas["$defs"]
    if has_token:
        whole["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        whole["security"] = [{"token": []}]
    return json.dumps(whole).encode()


def _json_route(request: type[BaseModel], example: Any, reply: type[BaseModel]) -> dict[str, Any]:
    body = {"schema": _reference(request), "example": example}
    return _route({"application/json": body}, {}) | {"response_model": reply}


def _route(content: dict[str, Any], reply: dict[str, Any]) -> dict[str, Any]:
    """As keywords of `FastAPI.post`."""
    refusal = {"application/json": {"schema": _reference(Refusal)}}
    refusals = {x: {"description": text, "content": refusal} for x, text in _REFUSALS.items()}
    return {
        "responses": {200: reply, **refusals},
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def _reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}
