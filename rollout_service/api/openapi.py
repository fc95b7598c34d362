"""OpenAPI schemas for the bodies that the routes decode and encode without FastAPI."""

from typing import Any

import msgspec
from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from rollout_client.types import FloatArray, Page, PolicyInfo, Receipt, RunInfo, TaskState

from .schemas import REQUEST_MODELS


class ApiErrorDetails(msgspec.Struct):
    """The cause of an error. `field` is the request field or query parameter that caused it, if any."""

    code: str
    message: str
    field: str | None


class ErrorResponse(msgspec.Struct):
    """The body of every error response."""

    error: ApiErrorDetails


def _describe_json_content(value_type: type) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{value_type.__name__}"}}}}


def get_route_options(
    request_type: type[BaseModel] | None = None, response_type: type[msgspec.Struct] | None = None, status: int = 200
) -> dict[str, Any]:
    """Return the arguments of a route decorator that document `request_type`, `response_type` and `status`."""
    return {
        "status_code": status,
        "responses": {
            status: _describe_json_content(response_type) if response_type else {},
            "4XX": {"description": "The request was rejected."} | _describe_json_content(ErrorResponse),
        },
        "openapi_extra": {"requestBody": _describe_json_content(request_type)} if request_type else None,
    }


def add_schemas(app: FastAPI) -> None:
    """Add the schemas of all request and response bodies to the OpenAPI document of `app`."""

    def get_array_schema(value_type: object) -> dict[str, Any]:
        return {"type": "array", "items": {"type": "number" if value_type == FloatArray else "integer"}}

    ref_prefix = "#/components/schemas/"
    response_types = [ErrorResponse, Page, PolicyInfo, Receipt, RunInfo, TaskState]
    _, response_schemas = msgspec.json.schema_components(
        response_types, schema_hook=get_array_schema, ref_template=ref_prefix + "{name}"
    )
    _, request_schemas = models_json_schema(
        [(model, "validation") for model in REQUEST_MODELS], ref_template=ref_prefix + "{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(
        response_schemas | request_schemas["$defs"]
    )
