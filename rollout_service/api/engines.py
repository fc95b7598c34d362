"""The routes that list, add and remove engines."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ..engine_spec import EngineKind
from ..engines.status import EngineStatus
from ..errors import ApiError, SetupError
from ..policy.gate import PolicyRegistry
from ..policy.state import DEFAULT_POLICY
from ..store import policy as policy_queries
from .context import Context
from .openapi import get_route_options
from .responses import make_json_response
from .schemas import AddEngineRequest, read_request

router = APIRouter(prefix="/v1", tags=["control"])


@router.get("/engines")
async def list_engines(context: Context) -> Response:
    """Return each engine's state, and the properties of the first engine that connected."""
    status = context.backend.get_status()
    properties = {name: getattr(status.info, name, None) for name in ("model", "context_length", "logprob_modes")}
    engines = [_format_engine(engine, context.policies) for engine in status.engines]
    return make_json_response({"engines": engines, "held_back": status.waiting_episode_count} | properties)


@router.post("/engines", **get_route_options(AddEngineRequest))
async def add_engine(request: Request, context: Context) -> Response:
    """Add an engine until the last replica stops. If it is not up yet, the service waits for it."""
    body = await read_request(request, AddEngineRequest)
    if context.settings.uses_engine(EngineKind.EMBEDDED):
        raise ApiError(409, "embedded", "the embedded engine must be the only one; start the service with --engine URL")
    if context.membership is None:
        raise ApiError(409, "chat_api", "this service uses a chat API, and accepts no engines")
    engine = context.membership.create_engine(body.url)
    if engine.name in context.controller.get_draining_engines():
        raise ApiError(409, "draining", "url: this engine is being removed; add it again afterwards", "url")
    try:
        await context.membership.check_engine(engine)
    except SetupError as error:
        raise ApiError(422, "invalid", f"url: {error}", "url") from None
    await context.propagator.propagate(await context.store.write(policy_queries.add_engine, engine.name, body.url))
    return await list_engines(context)


@router.delete("/engines", **get_route_options())
async def remove_engine(
    context: Context,
    url: Annotated[str, Query(description="The engine's URL, as `GET /v1/engines` lists it.")],
    drain: Annotated[bool, Query(description="Let its generations finish, instead of aborting them.")] = True,
) -> Response:
    """Remove an engine, and return once no live replica has a request there. Its episodes continue on others."""
    name = url.rstrip("/")
    names = context.membership.get_engine_names() if context.membership else []
    if name not in names or context.settings.uses_engine(EngineKind.EMBEDDED):
        raise ApiError(404, "unknown_engine", "url: there is no such engine; GET /v1/engines lists them", "url")
    state = await context.store.write(policy_queries.remove_engine, name, drain)
    await context.propagator.wait_for_all_replicas(state, lambda status: name not in status.draining_engines)
    return await list_engines(context)


def _format_engine(engine: EngineStatus, policies: PolicyRegistry) -> dict[str, object]:
    versions = {policy.name: policy.version if policy.name in engine.policy_names else None for policy in policies}
    return {
        "url": engine.name,
        "up": engine.is_up,
        "problem": engine.problem or engine.weight_problem or engine.request_problem,
        "weight_version": versions[DEFAULT_POLICY],
        "weight_versions": versions,
        "paused": engine.is_paused,
        "draining": engine.is_draining,
        "in_flight": engine.request_counts.total(),
        "caches": [
            {
                "rank": cache.rank,
                "episodes": cache.episode_count,
                "block_tokens": cache.block_tokens,
                "used_blocks": cache.used_blocks,
                "blocks": cache.capacity_blocks,
            }
            for cache in engine.caches
        ],
    }
