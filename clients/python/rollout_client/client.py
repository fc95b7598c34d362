"""The synchronous and the asynchronous client. Both drive the request flows of `_requests.flows`."""

import asyncio
import time
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

import httpx

from ._requests.flows import Flow, RequestFlows, RetryDelay, StreamFlow
from .batches import Batch, BatchBuilder
from .bodies import TaskInput
from .publishing import SavableModel, delete_if_rejected, delete_unused_directories, save_model
from .types import Group, Page, PolicyInfo, Receipt, RunInfo, TaskState

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:8700"


class RunSettingsUpdate(TypedDict, total=False):
    """The settings of a run that `configure` can change."""

    max_staleness: int | None
    max_ahead: int | None
    drop_uniform: bool
    priority: float
    policy: str


class _BaseClient:
    """The constructor and the properties that both clients share."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        run: str | None = None,
        *,
        api_key: str | None = None,
        patience_s: float = 300.0,
        run_id: str | None = None,
    ) -> None:
        """Create a client for one run of a service.

        Args:
            url: The base URL of the service.
            run: The name of the run. Defaults to a new random name.
            api_key: Defaults to the environment variable ROLLOUT_API_KEY.
            patience_s: The retry timeout: how long a request is retried while the service is unreachable or overloaded.
            run_id: The `run_id` saved in a checkpoint, so that another run of the same name rejects its cursor.
        """
        self._flows = RequestFlows(url, run, api_key, patience_s, run_id)
        self._create_http_client()

    def _create_http_client(self) -> None:
        raise NotImplementedError

    @property
    def run(self) -> str:
        """The name of the run."""
        return self._flows.run

    @property
    def run_id(self) -> str | None:
        """Distinguishes this run from a deleted one of the same name. Known after the first submission or read."""
        return self._flows.run_id


class Client(_BaseClient):
    """The synchronous client. Every call is idempotent and retried, and every group is validated on arrival."""

    def submit(self, tasks: Iterable[TaskInput]) -> Receipt:
        """Queue `tasks` atomically: if one is rejected, none is queued."""
        return self._run_flow(self._flows.submit_tasks(tasks))

    def validate(self, tasks: Iterable[TaskInput]) -> None:
        """Raise `ServiceError` for the first of `tasks` that the service cannot run. Nothing is queued."""
        self._run_flow(self._flows.validate_tasks(tasks))

    def stream(self, after: int | None = None) -> Iterator[Group]:
        """Yield groups as they finish, until the run is closed and complete.

        The stream starts after the cursor `after`, or by default after the last ack.
        """
        return self._drive_flow(self._flows.stream_groups(after))

    def ack(self, cursor: int, keep_after: int | None = None) -> RunInfo:
        """Mark groups up to `cursor` as consumed. Groups after `keep_after`, a checkpoint's cursor, never expire."""
        return self._run_flow(self._flows.ack_groups(cursor, keep_after))

    def rollout(self, tasks: Iterable[TaskInput]) -> list[Group]:
        """Run `tasks` and return their groups in the same order.

        The groups are acked, but never past a group that `rollout` calls of this client did not collect.
        """
        return self._run_flow(self._flows.run_rollout(tasks))

    def batches(
        self,
        tasks: Iterable[TaskInput],
        groups: int,
        *,
        checkpoint: Mapping[str, Any] | None = None,
        max_outstanding: int | None = None,
        max_dropped: int | None = None,
    ) -> Iterator[Batch]:
        """Submit from `tasks`, which may be infinite, and yield batches of `ok` groups.

        This call takes over the run: it cancels the tasks that are unfinished at its start, and acks every group.

        Args:
            tasks: The dataset rows. After a restore, pass the same rows from their start.
            groups: The number of groups per batch. Only the last batch can be smaller.
            checkpoint: The `checkpoint` of the last batch that the restored weights were trained on.
            max_outstanding: The limit on tasks that are submitted and not yet yielded. The default depends on the
                run's `max_ahead` and `max_staleness`.
            max_dropped: The number of consecutive dropped groups at which `BatchError` is raised.
        """
        builder = BatchBuilder(self._flows, tasks, groups, checkpoint, max_outstanding, max_dropped)
        return self._drive_flow(builder.stream_batches())

    def pull(
        self,
        after: int | None = None,
        limit: int | None = None,
        wait_s: float = 0.0,
        *,
        ignore_max_staleness: bool = False,
    ) -> Page:
        """Return up to `limit` groups after the cursor `after`, waiting up to `wait_s` for the first.

        With `ignore_max_staleness`, a group is `stale` only if it was rolled back.
        """
        return self._run_flow(self._flows.pull_page(after, limit, wait_s, ignore_max_staleness))

    def task(self, task_id: str, wait_s: float = 0.0) -> TaskState:
        """Return the state of the task `task_id`, waiting up to `wait_s` for its group."""
        return self._run_flow(self._flows.get_task_state(task_id, wait_s))

    def cancel(self, task_ids: Iterable[str] | None = None) -> list[str]:
        """Cancel `task_ids`, or by default all unfinished tasks. Return the ids that this call cancelled."""
        return self._run_flow(self._flows.cancel_tasks(task_ids))

    def close_run(self) -> RunInfo:
        """Close the run to new tasks, so that streams can end."""
        return self._run_flow(self._flows.close_run())

    def info(self) -> RunInfo:
        """Return the counters, settings and statistics of the run."""
        return self._run_flow(self._flows.get_run_info())

    def stats(self, prefix: str = "rollout/") -> dict[str, float]:
        """Return the run's cumulative statistics and backlog as a flat dict, with `prefix` before each key."""
        return self._run_flow(self._flows.get_run_statistics(prefix))

    def configure(self, **settings: Unpack[RunSettingsUpdate]) -> RunInfo:
        """Change the given `settings` of the run, and create the run if it does not exist."""
        return self._run_flow(self._flows.configure_run(settings))

    def policy(self) -> PolicyInfo:
        """Return the state of the run's policy, on which `pause` and `resume` also act."""
        return self._run_flow(self._flows.get_policy())

    def pause(self, mode: Literal["abort", "drain"] = "abort") -> PolicyInfo:
        """Pause generation in all runs of the policy, and return once no request is in flight.

        The `mode` "abort" interrupts the requests in flight, and "drain" lets them finish.
        """
        return self._run_flow(self._flows.pause_policy(mode))

    def resume(
        self, version: int | None = None, *, model: str | None = None, weights: str | PathLike[str] | None = None
    ) -> PolicyInfo:
        """Resume generation.

        Args:
            version: The policy version of the tokens that are sampled from now on.
            model: The name of a LoRA adapter that the trainer has loaded into the engines, or "" for no adapter.
            weights: A directory under the service's `weights_root`, with a full checkpoint or a LoRA adapter. The
                service loads it into every engine, and pauses for that by itself.
        """
        return self._run_flow(self._flows.resume_policy(version, model, weights))

    def policies(self) -> list[PolicyInfo]:
        """Return the state of every policy."""
        return self._run_flow(self._flows.list_policies())

    def list_environments(self) -> list[dict[str, Any]]:
        """Return the name, tool schemas and fingerprint of each environment that a task may name."""
        return self._run_flow(self._flows.list_environments())

    def publish_weights(self, model: SavableModel, version: int, directory: str | PathLike[str]) -> PolicyInfo:
        """Save `model` and load it into every engine as `version`. Then delete the saves that no policy needs.

        Args:
            model: A transformers or PEFT model, or any object with `save_pretrained(path)`.
            version: The policy version of these weights.
            directory: The service's `weights_root` or a directory under it. Each save is a new subdirectory.
        """
        policy_name = self._run_flow(self._flows.get_policy_name())
        with delete_if_rejected(save_model(model, directory, policy_name, version)) as saved_directory:
            info = self.resume(version, weights=saved_directory)
        delete_unused_directories(directory, policy_name, self.policies())
        return info

    def delete_run(self) -> None:
        """Delete the run with its tasks and groups."""
        self._run_flow(self._flows.delete_run())

    def close(self) -> None:
        """Close the connections. The run is not affected."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_http_client(self) -> None:
        self._http = httpx.Client()

    def _run_flow(self, flow: Flow[T]) -> T:
        """Run `flow` to completion and return its result."""
        results: list[T] = []
        for _ in self._drive_flow(_capture_result(flow, results)):
            pass
        return results[0]

    def _drive_flow(self, flow: StreamFlow[T]) -> Generator[T, None, None]:
        """Perform the requests and delays of `flow`, and yield its other items."""
        outcome: Any = None
        while step := _advance_flow(flow, outcome):
            if isinstance(step, RetryDelay):
                time.sleep(step.seconds)
            elif isinstance(step, httpx.Request):
                try:
                    outcome = self._http.send(step)
                except httpx.TransportError as error:
                    outcome = error
            else:
                yield step


class AsyncClient(_BaseClient):
    """The asyncio client. It has the same methods as `Client`, which documents them."""

    async def submit(self, tasks: Iterable[TaskInput]) -> Receipt:
        return await self._run_flow(self._flows.submit_tasks(tasks))

    async def validate(self, tasks: Iterable[TaskInput]) -> None:
        await self._run_flow(self._flows.validate_tasks(tasks))

    def stream(self, after: int | None = None) -> AsyncIterator[Group]:
        return self._drive_flow(self._flows.stream_groups(after))

    async def ack(self, cursor: int, keep_after: int | None = None) -> RunInfo:
        return await self._run_flow(self._flows.ack_groups(cursor, keep_after))

    async def rollout(self, tasks: Iterable[TaskInput]) -> list[Group]:
        return await self._run_flow(self._flows.run_rollout(tasks))

    def batches(
        self,
        tasks: Iterable[TaskInput],
        groups: int,
        *,
        checkpoint: Mapping[str, Any] | None = None,
        max_outstanding: int | None = None,
        max_dropped: int | None = None,
    ) -> AsyncIterator[Batch]:
        builder = BatchBuilder(self._flows, tasks, groups, checkpoint, max_outstanding, max_dropped)
        return self._drive_flow(builder.stream_batches())

    async def pull(
        self,
        after: int | None = None,
        limit: int | None = None,
        wait_s: float = 0.0,
        *,
        ignore_max_staleness: bool = False,
    ) -> Page:
        return await self._run_flow(self._flows.pull_page(after, limit, wait_s, ignore_max_staleness))

    async def task(self, task_id: str, wait_s: float = 0.0) -> TaskState:
        return await self._run_flow(self._flows.get_task_state(task_id, wait_s))

    async def cancel(self, task_ids: Iterable[str] | None = None) -> list[str]:
        return await self._run_flow(self._flows.cancel_tasks(task_ids))

    async def close_run(self) -> RunInfo:
        return await self._run_flow(self._flows.close_run())

    async def info(self) -> RunInfo:
        return await self._run_flow(self._flows.get_run_info())

    async def stats(self, prefix: str = "rollout/") -> dict[str, float]:
        return await self._run_flow(self._flows.get_run_statistics(prefix))

    async def configure(self, **settings: Unpack[RunSettingsUpdate]) -> RunInfo:
        return await self._run_flow(self._flows.configure_run(settings))

    async def policy(self) -> PolicyInfo:
        return await self._run_flow(self._flows.get_policy())

    async def pause(self, mode: Literal["abort", "drain"] = "abort") -> PolicyInfo:
        return await self._run_flow(self._flows.pause_policy(mode))

    async def resume(
        self, version: int | None = None, *, model: str | None = None, weights: str | PathLike[str] | None = None
    ) -> PolicyInfo:
        return await self._run_flow(self._flows.resume_policy(version, model, weights))

    async def policies(self) -> list[PolicyInfo]:
        return await self._run_flow(self._flows.list_policies())

    async def list_environments(self) -> list[dict[str, Any]]:
        return await self._run_flow(self._flows.list_environments())

    async def publish_weights(self, model: SavableModel, version: int, directory: str | PathLike[str]) -> PolicyInfo:
        policy_name = await self._run_flow(self._flows.get_policy_name())
        saved_directory = await asyncio.to_thread(save_model, model, directory, policy_name, version)
        with delete_if_rejected(saved_directory):
            info = await self.resume(version, weights=saved_directory)
        await asyncio.to_thread(delete_unused_directories, directory, policy_name, await self.policies())
        return info

    async def delete_run(self) -> None:
        await self._run_flow(self._flows.delete_run())

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _create_http_client(self) -> None:
        self._http = httpx.AsyncClient()

    async def _run_flow(self, flow: Flow[T]) -> T:
        """Run `flow` to completion and return its result."""
        results: list[T] = []
        async for _ in self._drive_flow(_capture_result(flow, results)):
            pass
        return results[0]

    async def _drive_flow(self, flow: StreamFlow[T]) -> AsyncIterator[T]:
        """Perform the requests and delays of `flow`, and yield its other items."""
        outcome: Any = None
        while step := _advance_flow(flow, outcome):
            if isinstance(step, RetryDelay):
                await asyncio.sleep(step.seconds)
            elif isinstance(step, httpx.Request):
                try:
                    outcome = await self._http.send(step)
                except httpx.TransportError as error:
                    outcome = error
            else:
                yield step


def _capture_result(flow: Flow[T], results: list[T]) -> StreamFlow[None]:
    """Run `flow` and append its return value to `results`."""
    results.append((yield from flow))


def _advance_flow(flow: StreamFlow[T], outcome: object) -> httpx.Request | RetryDelay | T | None:
    """Resume `flow` with `outcome`. Return its next step, or None if it has ended."""
    try:
        return flow.send(outcome)
    except StopIteration:
        return None
