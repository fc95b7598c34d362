"""Decodes and validates the responses of the service."""

from typing import TypeVar

import httpx
import msgspec

from ..errors import InvariantError, ServiceError
from ..invariants import check_group
from ..types import Group
from ..wire import MSGPACK, from_json, from_msgpack, validate_format_version

T = TypeVar("T")


class _ErrorDetails(msgspec.Struct):
    """The `error` object of an error response."""

    code: str
    message: str
    field: str | None = None


class _ErrorBody(msgspec.Struct):
    """The body of an error response."""

    error: _ErrorDetails


def decode_response(response: httpx.Response, response_type: type[T]) -> T:
    """Decode the msgpack or JSON body of `response` as `response_type`. Raises `msgspec.DecodeError`."""
    decode = from_msgpack if response.headers.get("content-type") == MSGPACK else from_json
    return decode(response.content, response_type)


def parse_service_error(response: httpx.Response) -> ServiceError:
    """Return the error that an unsuccessful `response` describes."""
    try:
        details = from_json(response.content, _ErrorBody).error
    except msgspec.DecodeError:  # The error page of a proxy.
        details = _ErrorDetails("http_error", response.text[:200] or response.reason_phrase)
    return ServiceError(response.status_code, details.code, details.message, details.field)


def get_retry_after_s(response: httpx.Response) -> int:
    """Return the seconds in the Retry-After header of `response`, or 0 if it has no such number."""
    retry_after = response.headers.get("retry-after", "")
    return int(retry_after) if retry_after.isdigit() else 0


def validate_group(group: Group) -> None:
    """Raise `FormatError` if the format of `group` is too new, or `InvariantError` if it violates an invariant."""
    validate_format_version(group.format)
    violations = check_group(group)
    if violations:
        raise InvariantError(f"group {group.seq} (task {group.task_id}): {'; '.join(violations)}")
