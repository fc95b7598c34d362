"""The routes that describe the service itself: probes, metrics and the list of environments."""

import inspect

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from ..errors import ApiError
from .context import Context
from .responses import make_json_response

router = APIRouter(tags=["service"])


@router.get("/healthz")
async def check_health(context: Context) -> Response:
    """Return 200 unless a background task has died."""
    if context.supervisor.failure:
        raise ApiError(503, "unhealthy", "a background task has died; the log says why")
    return make_json_response({"status": "ok"})


@router.get("/readyz")
async def check_readiness(context: Context) -> Response:
    """Return 200 while the store and an engine are up, and the service is not stopping.

    An engine's weights do not count, since the `resume` that restores them must be able to reach this replica.
    """
    if context.supervisor.is_draining:
        raise ApiError(503, "shutting_down", "the service is stopping")
    if context.heartbeat.problem:
        raise ApiError(503, "store_unavailable", "the store cannot be reached or written; the log says why")
    if not context.backend.available.is_set():
        raise ApiError(503, "no_engine", "no engine is up; /v1/engines says why")
    return make_json_response({"status": "ready"})


@router.get("/metrics", responses={200: {"content": {"text/plain": {}}}}, response_class=Response)
async def get_metrics(context: Context) -> Response:
    """Return this replica's metrics in Prometheus' text format."""
    return Response(generate_latest(context.monitor.registry), media_type="text/plain; version=0.0.4")


@router.get("/v1/environments")
async def list_environments(context: Context) -> Response:
    """Return the values that a task's `env` may have, with the schemas of their tools."""
    environments = [
        {
            "name": name,
            "description": inspect.cleandoc(environment.cls.__doc__ or ""),
            "tools": environment.schemas,
            "fingerprint": context.environments.fingerprints.get(name),
            "stuck_calls": environment.limiter.stuck_call_count,
        }
        for name, environment in sorted(context.environments.items())
    ]
    return make_json_response({"environments": environments})
