"""The viewer's data routes, for both a service and a file. All are GET requests that do not modify a run."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from rollout_client.types import Group, GroupStatus, StopReason, Trajectory

from ...chat import ChatModel
from ...errors import ApiError
from ...store import Store, runs, viewer_queries
from ..openapi import get_route_options
from ..responses import make_json_response
from ..runs import RunName
from ..schemas import Cursor
from .statistics import compute_run_statistics
from .token_text import TokenTextDecoder, find_divergence, get_top_logprobs

router = APIRouter(prefix="/v1/browse", tags=["viewer"])
Seq = Annotated[int, Path(ge=1, lt=2**62)]
Index = Annotated[int, Path(ge=0)]
_FilterText = Annotated[str, Field(max_length=256, pattern=r"^[^\x00]*$")]


@dataclass(frozen=True)
class ViewerContext:
    """The store that the viewer reads, and the model whose tokenizer decodes its tokens."""

    store: Store
    model: ChatModel | None
    file: str | None = None
    """The name of the file that was imported into the store, or None for a service."""


async def _get_context(request: Request) -> ViewerContext:
    context: ViewerContext = request.app.state.viewer_context
    return context


InjectedContext = Annotated[ViewerContext, Depends(_get_context)]


class GroupListQuery(BaseModel):
    """The filters and the pagination of a group list."""

    model_config = ConfigDict(extra="forbid")
    status: GroupStatus | None = None
    ending: Literal[StopReason, "failed"] | None = Field(
        None, description="A stop reason of at least one trajectory, or `failed`."
    )
    env: _FilterText | None = None
    min_reward: FiniteFloat | None = Field(None, description="The lower bound of the group's mean reward.")
    max_reward: FiniteFloat | None = Field(None, description="The upper bound of the group's mean reward.")
    mixed: bool = Field(False, description="Only groups whose trajectories' rewards differ.")
    version: Cursor | None = Field(None, description="A policy version within the group's version range.")
    search: _FilterText | None = Field(None, description="A substring of the task ID or of the start of the prompt.")
    before: Cursor | None = Field(None, description="Return the page of groups below this seq.")
    after: Cursor | None = Field(None, description="Return the page of groups above this seq.")
    limit: int = Field(50, ge=1, le=1000)


@router.get("", **get_route_options())
async def browse_runs(context: InjectedContext) -> Response:
    """List the runs, newest first."""
    return make_json_response({"runs": (await context.store.read(runs.list_runs))[::-1], "file": context.file})


@router.get("/{run}", **get_route_options())
async def browse_run(run: RunName, context: InjectedContext) -> Response:
    """Return the run's summary statistics, including its reward by policy version."""
    overview = await context.store.read(viewer_queries.get_run_overview, run)
    return make_json_response(compute_run_statistics(overview, include_throughput=context.file is None))


@router.get("/{run}/groups", **get_route_options())
async def browse_groups(run: RunName, query: Annotated[GroupListQuery, Query()], context: InjectedContext) -> Response:
    """List summaries of the groups that match the filters, newest first."""
    group_filter = viewer_queries.GroupFilter(**query.model_dump(exclude={"before", "after", "limit"}))
    return make_json_response(
        await context.store.read(
            viewer_queries.list_group_summaries, run, group_filter, query.before, query.after, query.limit
        )
    )


@router.get("/{run}/groups/{seq}", **get_route_options())
async def browse_group(run: RunName, seq: Seq, context: InjectedContext) -> Response:
    """Return one group, with each segment's length instead of its arrays."""
    stored = await context.store.read(viewer_queries.get_group_body, run, seq)
    summary = msgspec.structs.asdict(stored.group) | {
        "trajectories": list(map(_summarize_trajectory, stored.group.trajectories))
    }
    metadata = {"status": stored.status, "first": stored.first_seq, "last": stored.last_seq}
    return await asyncio.to_thread(make_json_response, {"group": summary} | metadata)


@router.get("/{run}/groups/{seq}/trajectories/{trajectory_index}/segments/{segment_index}", **get_route_options())
async def browse_segment(
    run: RunName, seq: Seq, trajectory_index: Index, segment_index: Index, context: InjectedContext
) -> Response:
    """Return one segment's arrays, token texts and divergence point."""
    group = (await context.store.read(viewer_queries.get_group_body, run, seq)).group
    trajectory = _get_trajectory(group, trajectory_index, segment_index)
    decoder = _create_decoder(context)

    def build_response() -> Response:
        segment = trajectory.segments[segment_index]
        arrays = {name: getattr(segment, name) for name in ("token_ids", "loss_mask", "logprobs", "hint_logprobs")}
        texts = decoder.decode_tokens(segment.token_ids) if decoder else {"texts": None, "bytes": {}, "controls": []}
        is_other_model = context.model is not None and group.fingerprint not in (None, context.model.fingerprint)
        return make_json_response(
            arrays
            | texts
            | {"other_model": is_other_model, "divergence": find_divergence(trajectory, segment_index, decoder)}
        )

    return await asyncio.to_thread(build_response)


@router.get(
    "/{run}/groups/{seq}/trajectories/{trajectory_index}/segments/{segment_index}/top/{position}", **get_route_options()
)
async def browse_top(
    run: RunName, seq: Seq, trajectory_index: Index, segment_index: Index, position: Index, context: InjectedContext
) -> Response:
    """Return the top logprobs of the token at `position`, if it was sampled and the task requested them."""
    trajectory = _get_trajectory(
        (await context.store.read(viewer_queries.get_group_body, run, seq)).group, trajectory_index, segment_index
    )
    return make_json_response(
        {"top": get_top_logprobs(trajectory.segments[segment_index], position, _create_decoder(context))}
    )


def _create_decoder(context: ViewerContext) -> TokenTextDecoder | None:
    return TokenTextDecoder(context.model.tokenizer) if context.model else None


def _get_trajectory(group: Group, index: int, segment_index: int) -> Trajectory:
    """Return trajectory `index` of `group`. Raise a 404 error unless it has a segment `segment_index`."""
    if index >= len(group.trajectories) or segment_index >= len(group.trajectories[index].segments):
        message = f"group {group.seq} has no trajectory {index} with a segment {segment_index}"
        raise ApiError(404, "unknown_segment", message)
    return group.trajectories[index]


def _summarize_trajectory(trajectory: Trajectory) -> dict[str, Any]:
    """Return the fields of `trajectory`, with a summary of each segment instead of its arrays."""
    segments = [
        {"length": len(segment.token_ids), "versions": segment.versions, "has_top": segment.top is not None}
        for segment in trajectory.segments
    ]
    return msgspec.structs.asdict(trajectory) | {"segments": segments}
