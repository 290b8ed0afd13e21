"""The OpenAPI description. Routes read their own bodies, so FastAPI has to be told of them."""

from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tokenway.http.json_response import json_response

_BODIES = "x-bodies"
_SCHEMAS: dict[str, type[BaseModel]] = {}
_ROOT = {"url": "/"}
_MODEL = {
    "url": "/models/{name}",
    "description": "For this model alone, so that a request needs no `model`.",
    "variables": {"name": {"default": "NAME"}},
}
_SESSION = {
    "url": "/sessions/{id}",
    "description": "With --record, it is recorded in this session. The first use creates it.",
    "variables": {"id": {"default": "run-1"}},
}


def takes(*schemas: type[BaseModel], generates: bool = False) -> dict[str, Any]:
    """A route's arguments, for a body that is one of the schemas."""
    content: dict[str, Any] = {"text/event-stream": {}} if generates else {}
    servers = {"servers": [_ROOT, _SESSION, _MODEL]} if generates else {}
    _SCHEMAS.update({schema.__name__: schema for schema in schemas})
    return {
        "openapi_extra": {_BODIES: [schema.__name__ for schema in schemas], **servers},
        "responses": {
            200: {"content": content},
            "default": {"description": "An error, in the protocol's own shape."},
        },
    }


def takes_query(schema: type[BaseModel]) -> dict[str, Any]:
    """A route's arguments, for a query that it validates itself."""
    fields = schema.model_json_schema()["properties"]
    parameters = [
        {"name": name, "in": "query", "schema": field}
        for name, field in fields.items()
        if name != "model"
    ]
    return {"openapi_extra": {"parameters": parameters}}


def add_routes(app: FastAPI, root_path: str) -> None:
    """FastAPI's own need the root path in the router, which would take it off a second time."""
    description = cache(partial(describe, app, root_path))

    @app.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    def openapi() -> Response:
        return json_response(description())

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url=f"{root_path}/openapi.json", title=app.title)


def describe(app: FastAPI, root_path: str) -> dict[str, Any]:
    def below_root(servers: list[Any]) -> list[Any]:
        return [each | {"url": (root_path + each["url"]).rstrip("/") or "/"} for each in servers]

    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    references, definitions = models_json_schema(
        [(schema, "validation") for schema in _SCHEMAS.values()],
        ref_template="#/components/schemas/{model}",
    )
    by_name = {schema.__name__: reference for (schema, _), reference in references.items()}
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["servers"] = below_root([_ROOT, _MODEL])
    document["security"] = [{"key": []}, {}]
    for operations in document["paths"].values():
        for operation in operations.values():
            if "servers" in operation:
                operation["servers"] = below_root(operation["servers"])
            if options := [by_name[name] for name in operation.pop(_BODIES, ())]:
                schema = {"anyOf": options} if len(options) > 1 else options[0]
                operation["requestBody"] = {
                    "required": True,
                    "content": {"application/json": {"schema": schema}},
                }
    return document
