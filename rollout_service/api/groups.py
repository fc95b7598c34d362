"""The routes that return groups by page, as a stream and by task. Reading does not delete a group."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Annotated, TypeVar

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from rollout_client.types import Page, TaskState
from rollout_client.wire import to_json

from ..errors import ApiError
from ..store import StoreUnavailableError
from ..store.encoding import convert_body_to_json
from ..store.groups import StoredPage, read_page, read_task, record_read_cursor
from ..store.transaction import get_task_topic
from .context import ApiContext, Context
from .openapi import get_route_options
from .responses import EventStreamResponse, convert_groups, make_error_body, make_groups_response
from .runs import RunName
from .schemas import Cursor

T = TypeVar("T")
HEARTBEAT_INTERVAL_S = 15.0
_STREAM_PAGE_LIMIT = 64
_STREAM_PAGE_BYTES = 2**19
"""A reader that stops reading retains one page."""
_STREAM_CHUNK_BYTES = 2**16
router = APIRouter(prefix="/v1/runs", tags=["groups"])


class CursorQuery(BaseModel):
    """The query parameters that select a position in a run's log."""

    model_config = ConfigDict(extra="forbid")
    after: Cursor | None = Field(None, description="Return groups after this cursor. The default is the last ack.")
    run_id: str | None = Field(None, description="The `run_id` that was returned with the cursor.")


class WaitQuery(BaseModel):
    """The query parameter for long polling."""

    model_config = ConfigDict(extra="forbid")
    wait: float = Field(0, ge=0, le=3600, description="Seconds to wait for a group.")


class PageQuery(CursorQuery, WaitQuery):
    """The query parameters of a page of groups."""

    limit: int = Field(256, ge=1, le=10_000, description="The maximum number of groups.")
    ignore_max_staleness: bool = Field(
        False, description="Deliver only rolled-back groups as `stale`, as for an export."
    )


@router.get("/{run}/groups", **get_route_options(response_type=Page))
async def get_groups(
    run: RunName, query: Annotated[PageQuery, Query()], request: Request, context: Context
) -> Response:
    """Return the next groups of the run. With `Accept: application/msgpack`, arrays are raw little-endian bytes."""
    page = await _wait_for_page(context, run, query, request)
    page_fields = {"cursor": page.cursor, "pending": page.pending, "ended": page.ended, "run_id": page.run_id}
    return await make_groups_response(request, page.groups, lambda groups: {"groups": groups} | page_fields)


@router.get("/{run}/tasks/{task_id:path}", **get_route_options(response_type=TaskState))
async def get_task(
    run: RunName, task_id: str, query: Annotated[WaitQuery, Query()], request: Request, context: Context
) -> Response:
    """Return the state of a task, and its group if it has finished."""
    topics = [get_task_topic(run, task_id), get_task_topic(run)]
    task = await _read_until(
        context,
        topics,
        request,
        query.wait,
        lambda: context.store.read(read_task, run, task_id),
        lambda task: bool(task.group),
    )
    body = {"task_id": task_id, "state": task.state}
    encoded_groups = [task.group] if task.group else []
    return await make_groups_response(
        request, encoded_groups, lambda groups: body | {"group": groups[0] if groups else None}
    )


@router.get("/{run}/stream", responses={200: {"content": {"text/event-stream": {}}}}, response_class=Response)
async def stream_groups(
    run: RunName,
    query: Annotated[CursorQuery, Query()],
    context: Context,
    last_event_id: Annotated[Cursor | None, Header()] = None,
) -> Response:
    """Stream server-sent events: one `group` per group, with its seq as id, and `end` when a closed run is complete."""
    # A reconnecting client repeats its original URL, so the header takes precedence over `after`.
    after = query.after if last_event_id is None else last_event_id
    try:
        # Read the first page before the stream starts, so that an invalid cursor gets an error status.
        first_page = await _wait_for_stream_page(context, run, after, query.run_id, 0)
    except ApiError as error:
        if error.field == "after" and last_event_id is not None:
            raise ApiError(error.status, error.code, str(error), "last-event-id") from None
        raise
    return EventStreamResponse(_generate_events(context, run, first_page))


async def _generate_events(context: ApiContext, run: str, page: StoredPage) -> AsyncGenerator[bytes, None]:
    """Yield the server-sent events for `page` and for all later pages of `run`, in small chunks."""
    events = bytearray()
    try:
        while True:
            await _append_events(events, page)
            page.groups.clear()
            while events:
                yield bytes(events[:_STREAM_CHUNK_BYTES])
                del events[:_STREAM_CHUNK_BYTES]
            if page.ended:
                return
            page = await _wait_for_stream_page(context, run, page.cursor, page.run_id, HEARTBEAT_INTERVAL_S)
    except ApiError as error:
        yield b"event: error\ndata: %b\n\n" % to_json(make_error_body(error))
    except StoreUnavailableError:
        return  # The client reconnects and then receives a 503.
    finally:
        # After a disconnect, a traceback keeps this frame in a reference cycle.
        events.clear()
        page.groups.clear()


async def _append_events(events: bytearray, page: StoredPage) -> None:
    """Append the server-sent events for `page` to `events`."""
    json_groups = await convert_groups(page.groups, convert_body_to_json)
    for seq, group in enumerate(json_groups, page.cursor - len(json_groups) + 1):
        events += b"event: group\nid: %d\ndata: %b\n\n" % (seq, group)
    if page.ended:
        events += b"event: end\ndata: %b\n\n" % to_json({"cursor": page.cursor})
    elif not json_groups:
        events += b": heartbeat\n\n"


async def _wait_for_stream_page(
    context: ApiContext, run: str, after: int | None, run_id: str | None, wait_s: float
) -> StoredPage:
    query = PageQuery(after=after, run_id=run_id, limit=_STREAM_PAGE_LIMIT, wait=wait_s, ignore_max_staleness=False)
    return await _wait_for_page(context, run, query, None, _STREAM_PAGE_BYTES)


async def _wait_for_page(
    context: ApiContext, run: str, query: PageQuery, request: Request | None, max_bytes: int | None = None
) -> StoredPage:
    """Return the page that `query` selects, with up to `max_bytes`. A disconnect of `request` ends the wait."""
    after = query.after
    run_id = query.run_id

    async def read() -> StoredPage:
        nonlocal after, run_id
        page = await context.store.read(
            read_page, run, after, query.limit, run_id, max_bytes, query.ignore_max_staleness
        )
        after = page.cursor
        run_id = page.run_id  # An ack or a re-created run must not move the cursor during the wait.
        return page

    page = await _read_until(context, [run], request, query.wait, read, lambda page: bool(page.groups) or page.ended)
    if page.must_record_cursor:
        await context.store.write(record_read_cursor, run, page.cursor, page.run_id)
    return page


async def _read_until(
    context: ApiContext,
    topics: list[str],
    request: Request | None,
    wait_s: float,
    read: Callable[[], Awaitable[T]],
    is_ready: Callable[[T], bool],
) -> T:
    """Call `read` after each change of `topics` until `is_ready(result)` or for `wait_s`. Return the last result.

    Raise ClientDisconnect if the client of `request` disconnects first.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + wait_s
    disconnect = None
    with context.store.watch(*topics) as changed, contextlib.ExitStack() as stack:
        while True:
            changed.clear()
            was_closing = context.supervisor.is_closing
            if disconnect and disconnect.done():
                raise ClientDisconnect
            result = await read()
            if is_ready(result) or loop.time() >= deadline:
                return result
            if was_closing:
                message = context.supervisor.failure_message or "the service is stopping; try again"
                raise ApiError(503, "shutting_down", message)
            if request is not None and disconnect is None:
                disconnect = asyncio.create_task(_wait_for_disconnect(request))
                disconnect.add_done_callback(lambda _: changed.set())
                stack.callback(disconnect.cancel)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await changed.wait()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
