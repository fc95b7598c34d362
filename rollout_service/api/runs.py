"""The routes that submit tasks and that read, configure and delete runs."""

import asyncio
import contextlib
import functools
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from rollout_client.types import Receipt, RunInfo

from ..monitoring.blockers import describe_blocker
from ..store import StoreUnavailableError, groups, runs, tasks
from ..store.alerts import make_run_progress
from ..store.policy import ensure_policy
from ..store.space import purge_deleted_runs, write_with_early_expiry
from .context import Context
from .openapi import get_route_options
from .responses import make_json_response
from .schemas import (
    AckRequest,
    CancelRequest,
    ConfigureRunRequest,
    SubmitRequest,
    parse_request,
    parse_tasks,
    read_body,
    read_request,
)

router = APIRouter(prefix="/v1/runs", tags=["runs"])
RunName = Annotated[str, Path(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]


@router.post("/{run}/tasks", **get_route_options(SubmitRequest, Receipt, 202))
async def submit_tasks(run: RunName, request: Request, context: Context, dry_run: bool = False) -> Response:
    """Queue the tasks, all or none, and create the run if necessary. With `dry_run`, only validate and return 204."""
    settings = context.settings
    body = await read_body(request, settings.max_body_bytes, {"dry_run"})
    new_tasks = await asyncio.to_thread(parse_tasks, body, context.validate_task, settings.max_pending_tasks)
    if dry_run:
        return Response(status_code=204)
    write = functools.partial(
        context.store.write, tasks.submit_tasks, run, new_tasks, settings.max_pending_tasks, settings.max_unacked_bytes
    )
    return make_json_response(await write_with_early_expiry(context.store, write), 202)


@router.post("/{run}/ack", **get_route_options(AckRequest, RunInfo))
async def ack_groups(run: RunName, request: Request, context: Context) -> Response:
    """Mark the groups up to `cursor` as consumed. A cursor before the last ack has no effect."""
    body = await read_request(request, AckRequest)
    max_unacked_bytes = context.settings.max_unacked_bytes
    return make_json_response(
        await context.store.write(groups.ack_groups, run, body.cursor, body.keep_after, body.run_id, max_unacked_bytes)
    )


@router.post("/{run}/cancel", **get_route_options(CancelRequest))
async def cancel_tasks(run: RunName, request: Request, context: Context) -> Response:
    """Finish tasks as `cancelled` groups, and return the ids that this request cancelled."""
    raw_body = await read_body(request, context.settings.max_body_bytes)
    body = await asyncio.to_thread(parse_request, raw_body, CancelRequest)
    return make_json_response({"cancelled": await context.store.write(tasks.cancel_tasks, run, body.task_ids)})


@router.post("/{run}/close", **get_route_options(response_type=RunInfo))
async def close_run(run: RunName, context: Context) -> Response:
    """Close the run, so that it rejects new tasks. Its streams end after the last group."""
    return make_json_response(await context.store.write(runs.close_run, run))


@router.get("")
async def list_runs(context: Context) -> Response:
    """Return all runs in the order of their creation."""
    return make_json_response({"runs": await context.store.read(runs.list_runs)})


@router.get("/{run}", **get_route_options(response_type=RunInfo))
async def get_run(run: RunName, context: Context) -> Response:
    """Return the run's counters, settings and statistics, and what blocks it, if anything does."""
    info = await context.store.read(runs.get_run_info, run)
    info.blocker = describe_blocker(
        make_run_progress(info, context.settings.max_unacked_bytes), context.policies, context.backend
    )
    return make_json_response(info)


@router.put("/{run}", **get_route_options(ConfigureRunRequest, RunInfo))
async def configure_run(run: RunName, request: Request, context: Context) -> Response:
    """Change the settings that the body contains, and create the run if necessary."""
    settings = (await read_request(request, ConfigureRunRequest)).model_dump(exclude_unset=True)
    if "policy" in settings:
        await context.propagator.propagate(await context.store.write(ensure_policy, settings["policy"]))
    return make_json_response(await context.store.write(runs.configure_run, run, settings))


@router.delete("/{run}", **get_route_options(status=204))
async def delete_run(run: RunName, context: Context) -> Response:
    """Delete the run with its tasks and groups, finished or not."""
    await context.store.write(runs.delete_run, run)
    with contextlib.suppress(StoreUnavailableError):  # The retention loop completes it.
        await purge_deleted_runs(context.store)
    return Response(status_code=204)
