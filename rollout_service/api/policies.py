"""The routes that read, pause, update and delete policies. `/v1/policy` is the policy named `default`."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from rollout_client.types import PolicyInfo

from ..errors import ApiError, InvalidFieldError
from ..policy.state import DEFAULT_POLICY, POLICY_NAME_PATTERN
from ..policy.update import ResumeArguments
from ..store.replicas import ClusterState
from .context import ApiContext, Context
from .openapi import get_route_options
from .responses import make_json_response
from .schemas import PauseRequest, ResumeRequest, read_request

router = APIRouter(prefix="/v1", tags=["control"])
PolicyName = Annotated[str, Path(pattern=POLICY_NAME_PATTERN)]


@router.get("/policies")
async def list_policies(context: Context) -> Response:
    """Return all policies, as `{"policies": [...]}`."""
    cluster = await context.propagator.read_cluster_state()
    infos = [_get_policy_info(context, cluster, name) for name in cluster.control_state.policies]
    return make_json_response({"policies": infos})


@router.get("/policies/{name}", **get_route_options(response_type=PolicyInfo))
async def get_policy(name: PolicyName, context: Context) -> Response:
    """Return the policy's version and state, and its generations in flight on all replicas."""
    return make_json_response(_get_policy_info(context, await context.propagator.read_cluster_state(), name))


@router.post("/policies/{name}/pause", **get_route_options(PauseRequest, PolicyInfo))
async def pause_policy(name: PolicyName, request: Request, context: Context) -> Response:
    """Stop sampling from the policy, and return once no live replica has a generation of it. Tools keep running."""
    body = await read_request(request, PauseRequest)
    try:
        await context.updater.pause(name, body.mode == "abort", body.timeout_s)
    except TimeoutError:
        raise ApiError(
            504,
            "pause_timeout",
            f"generations are still in flight after timeout_s ({body.timeout_s:g} s), or a replica is unresponsive. "
            'The policy stays paused: repeat the call, or use "mode": "abort"',
        ) from None
    return await get_policy(name, context)


@router.post("/policies/{name}/resume", **get_route_options(ResumeRequest, PolicyInfo))
async def resume_policy(name: PolicyName, request: Request, context: Context) -> Response:
    """Set the version and continue sampling. No pause is required. A lower version is a rollback.

    With `weights`, the call returns when every reachable engine holds them, or fails and leaves the version unchanged.
    """
    body = await read_request(request, ResumeRequest)
    try:
        checkpoint = await context.updater.validate_directory(body.weights) if body.weights else None
        arguments = ResumeArguments(body.version, checkpoint, body.model, "model" in body.model_fields_set)
        await context.updater.resume(name, arguments)
    except InvalidFieldError as error:
        raise ApiError(422, "invalid", str(error), error.field) from None
    return await get_policy(name, context)


@router.delete("/policies/{name}", **get_route_options(status=204))
async def delete_policy(name: PolicyName, context: Context) -> Response:
    """Delete a policy that has no unfinished tasks, and unload its adapter. `default` is reset to version 0."""
    await context.updater.delete(name)
    return Response(status_code=204)


@router.get("/policy", **get_route_options(response_type=PolicyInfo))
async def get_default_policy(context: Context) -> Response:
    """The same as `/v1/policies/default`."""
    return await get_policy(DEFAULT_POLICY, context)


@router.post("/policy/pause", **get_route_options(PauseRequest, PolicyInfo))
async def pause_default_policy(request: Request, context: Context) -> Response:
    """The same as `/v1/policies/default/pause`."""
    return await pause_policy(DEFAULT_POLICY, request, context)


@router.post("/policy/resume", **get_route_options(ResumeRequest, PolicyInfo))
async def resume_default_policy(request: Request, context: Context) -> Response:
    """The same as `/v1/policies/default/resume`."""
    return await resume_policy(DEFAULT_POLICY, request, context)


def _get_policy_info(context: ApiContext, cluster: ClusterState, name: str) -> PolicyInfo:
    policy = cluster.control_state.get_policy(name)
    base = cluster.control_state.base
    request_count = context.backend.get_status().request_counts.get(name, 0) + sum(
        status.request_counts.get(name, 0)
        for replica_id, status in cluster.live_replicas.items()
        if replica_id != context.store.replica_id
    )
    problem = None
    if policy.base_id != base.id:
        problem = "another policy has replaced the base weights of this one; publish an adapter for it"
    elif not context.backend.can_serve(name):
        problem = f"no engine is known to hold version {policy.version}; GET /v1/engines says why"
    base_weights = base.directory if policy.base_id == base.id else None
    fingerprint = policy.compute_weights_fingerprint(context.settings.model, context.backend.fingerprint)
    return PolicyInfo(
        policy.version,
        policy.paused,
        policy.model,
        policy.weights,
        request_count,
        name,
        base_weights,
        problem,
        fingerprint,
    )
