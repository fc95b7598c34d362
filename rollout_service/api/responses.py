"""HTTP responses. Token arrays bypass pydantic: a stored group is sent as is, or converted directly to JSON."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable

import msgspec
from fastapi import Request, Response
from fastapi.sse import EventSourceResponse
from starlette.types import Receive, Scope, Send

from rollout_client.wire import MSGPACK, to_json, to_msgpack

from ..errors import ApiError, replace_surrogates
from ..store.encoding import convert_body_to_json, convert_body_to_msgpack, is_json_body

_MAX_BYTES_ON_EVENT_LOOP = 2**18


class EventStreamResponse(EventSourceResponse):
    """Streams `events`, and closes that generator as soon as the client disconnects."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, headers={"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            await super().__call__(scope, receive, send)


def make_json_response(value: object, status: int = 200) -> Response:
    """Return a response with `value` encoded as JSON."""
    return Response(to_json(value), status, media_type="application/json")


def make_error_body(error: ApiError) -> dict[str, object]:
    """Return the body that describes `error` in a response or a server-sent event."""
    return {"error": {"code": error.code, "message": replace_surrogates(str(error)), "field": error.field}}


def make_error_response(error: ApiError) -> Response:
    """Return the response for `error`, with the headers that its status requires."""
    response = make_json_response(make_error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = "1"
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


async def convert_groups(encoded_groups: list[bytes], convert: Callable[[bytes], bytes]) -> list[bytes]:
    """Apply `convert` to each of `encoded_groups`, in a thread if they are large."""
    if sum(map(len, encoded_groups)) > _MAX_BYTES_ON_EVENT_LOOP:
        return await asyncio.to_thread(lambda: list(map(convert, encoded_groups)))
    return list(map(convert, encoded_groups))


async def make_groups_response(
    request: Request, encoded_groups: list[bytes], make_body: Callable[[list[msgspec.Raw]], object]
) -> Response:
    """Return `make_body(groups)` as msgpack if `request` accepts it, and otherwise as JSON.

    JSON takes precedence if `request` accepts both, and only JSON represents the groups exactly.
    """
    accept = request.headers.get("accept", "")
    has_json_body = any(map(is_json_body, encoded_groups))
    if MSGPACK not in accept or (has_json_body and "application/json" in accept):
        json_groups = await convert_groups(encoded_groups, convert_body_to_json)
        return make_json_response(make_body(list(map(msgspec.Raw, json_groups))))
    if has_json_body:
        encoded_groups = await convert_groups(encoded_groups, convert_body_to_msgpack)
    return Response(to_msgpack(make_body(list(map(msgspec.Raw, encoded_groups)))), media_type=MSGPACK)
