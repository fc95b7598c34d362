"""The sequence of requests behind each client call.

A flow is a generator that a client drives. When it yields an `httpx.Request`, the client sends the request and resumes
the flow with the response or the transport error. When it yields a `RetryDelay`, the client sleeps. A `StreamFlow` also
yields items for the caller.
"""

import logging
import os
import re
import time
import uuid
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from ..backoff import compute_backoff_s
from ..bodies import TaskInput, encode_json_body, make_task_dicts, validate_json_value, validate_list
from ..errors import FormatError, ServiceError, Unreachable
from ..types import Group, Page, PolicyInfo, Receipt, RunInfo, TaskState
from ..wire import MSGPACK
from .acks import AckTracker
from .responses import decode_response, get_retry_after_s, parse_service_error, validate_group

logger = logging.getLogger("rollout_client")
T = TypeVar("T")

LONG_POLL_S = 20.0  # Below the idle timeouts of common proxies.
_DEFAULT_POLICY = "default"
_REQUEST_TIMEOUT_S = 120.0
_CONNECT_TIMEOUT_S = 10.0
_INITIAL_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 3.0
_RETRYABLE_STATUSES = frozenset({429, 502, 503, 504})
_RUN_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


@dataclass(frozen=True)
class RetryDelay:
    """Tells the client to sleep before it resumes the flow."""

    seconds: float


Flow = Generator[httpx.Request | RetryDelay, Any, T]
"""A flow that returns one result."""
StreamFlow = Generator[httpx.Request | RetryDelay | T, Any, None]
"""A flow that yields any number of results."""


class _CancelResponse(msgspec.Struct):
    """The response to a cancel request."""

    cancelled: list[str]


class RequestFlows:
    """Creates the flows for one run. `Client` documents the parameters and the call behind each flow."""

    def __init__(self, url: str, run: str | None, api_key: str | None, patience_s: float, run_id: str | None) -> None:
        self.url = httpx.URL(url.rstrip("/"))
        if self.url.scheme not in ("http", "https"):
            raise ValueError(f"the service's URL must start with http:// or https://, not {url!r}")
        if run is not None and not _RUN_NAME_PATTERN.fullmatch(run):
            raise ValueError(
                f"invalid run name {run!r}: it must have 1 to 128 ASCII letters, digits, '.', '_' or '-', "
                "and start with a letter or a digit"
            )
        self.run = run or f"run-{uuid.uuid4().hex[:12]}"
        self.run_id = run_id
        self._run_path = f"/v1/runs/{self.run}"
        self._retry_timeout_s = patience_s
        self._headers = {"accept": f"{MSGPACK}, application/json", "content-type": "application/json"}
        api_key = api_key or os.environ.get("ROLLOUT_API_KEY")
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._ack_tracker = AckTracker()
        self._policy_name: str | None = None
        self._empty_wait_s = 0.0
        self._logged_blocker: str | None = None
        self._deleted_run_settings: dict[str, Any] = {}
        """The settings with which the run is created again after `delete_run`."""

    def set_default_run_id(self, run_id: str) -> None:
        """Set `self.run_id` unless it is already known."""
        self.run_id = self.run_id or run_id

    def submit_tasks(self, tasks: Iterable[TaskInput]) -> Flow[Receipt]:
        """Queue `tasks`. Missing ids are generated before the first attempt, so that a retry adds no duplicates."""
        task_dicts = make_task_dicts(tasks)
        for task in task_dicts:
            if task.get("id") is None:
                task["id"] = uuid.uuid4().hex
        if self._deleted_run_settings:
            yield from self.configure_run({})
        receipt = yield from self.send_request("POST", f"{self._run_path}/tasks", Receipt, {"tasks": task_dicts})
        self.set_default_run_id(receipt.run_id)
        return receipt

    def validate_tasks(self, tasks: Iterable[TaskInput]) -> Flow[None]:
        body = {"tasks": make_task_dicts(tasks)}
        yield from self._send_with_retries("POST", f"{self._run_path}/tasks", body, {"dry_run": True})

    def pull_page(
        self, after: int | None, limit: int | None, wait_s: float, ignore_max_staleness: bool = False
    ) -> Flow[Page]:
        """Read one page of groups and validate each of them."""
        query = {
            "after": after,
            "limit": limit,
            "wait": wait_s,
            "run_id": self.run_id,
            "ignore_max_staleness": ignore_max_staleness or None,
        }
        page = yield from self.send_request("GET", f"{self._run_path}/groups", Page, query=query)
        self.run_id = page.run_id
        for group in page.groups:
            validate_group(group)
        if page.groups or not page.pending:
            self._empty_wait_s = 0.0
            self._logged_blocker = None
        else:
            self._empty_wait_s += wait_s
            if self._empty_wait_s >= LONG_POLL_S:
                yield from self._log_blocker()
        return page

    def _log_blocker(self) -> Flow[None]:
        """Ask the service why no group has arrived, and log each new reason once."""
        self._empty_wait_s = 0.0
        blocker = (yield from self.send_request("GET", self._run_path, RunInfo)).blocker
        if blocker and blocker != self._logged_blocker:
            logger.warning("run %s cannot progress: %s", self.run, blocker)
        self._logged_blocker = blocker

    def stream_groups(self, after: int | None) -> StreamFlow[Group]:
        """Yield the groups after the cursor `after`, until the run is closed and complete."""
        while True:
            page = yield from self.pull_page(after, None, LONG_POLL_S)
            for group in page.groups:  # noqa: UP028 (a list iterator has no send method)
                yield group
            if page.ended:
                return
            after = page.cursor

    def get_task_state(self, task_id: str, wait_s: float) -> Flow[TaskState]:
        """Read the state of one task, and validate its group if it has one."""
        validate_json_value(task_id, "task_id")
        quoted_id = quote(task_id, safe="").replace(".", "%2E")
        state = yield from self.send_request(
            "GET", f"{self._run_path}/tasks/{quoted_id}", TaskState, query={"wait": wait_s}
        )
        if state.group:
            validate_group(state.group)
        return state

    def ack_groups(self, cursor: int, keep_after: int | None = None) -> Flow[RunInfo]:
        body = {"cursor": cursor, "keep_after": keep_after, "run_id": self.run_id}
        return (yield from self.send_request("POST", f"{self._run_path}/ack", RunInfo, body))

    def cancel_tasks(self, task_ids: Iterable[str] | None) -> Flow[list[str]]:
        validate_list(task_ids, "task_ids")
        body = {"task_ids": None if task_ids is None else list(task_ids)}
        response = yield from self.send_request("POST", f"{self._run_path}/cancel", _CancelResponse, body)
        return response.cancelled

    def close_run(self) -> Flow[RunInfo]:
        return (yield from self.send_request("POST", f"{self._run_path}/close", RunInfo))

    def get_run_info(self) -> Flow[RunInfo]:
        return (yield from self.send_request("GET", self._run_path, RunInfo))

    def get_run_statistics(self, prefix: str) -> Flow[dict[str, float]]:
        """Return the statistics and the task counts of the run as one flat dict, with `prefix` before each key."""
        run = yield from self.get_run_info()
        counts = {"submitted": run.submitted, "pending": run.pending, "unacked": run.cursor - run.acked}
        return {prefix + name: float(value) for name, value in {**run.stats, **counts}.items()}

    def configure_run(self, settings: Mapping[str, Any]) -> Flow[RunInfo]:
        info = yield from self.send_request("PUT", self._run_path, RunInfo, self._deleted_run_settings | dict(settings))
        self._deleted_run_settings = {}
        self._policy_name = info.policy
        return info

    def get_policy_name(self) -> Flow[str]:
        """Return the name of the run's policy. Another client may have configured it, so the service is asked."""
        if self._policy_name is None:
            try:
                self._policy_name = (yield from self.send_request("GET", self._run_path, RunInfo)).policy
            except ServiceError as error:
                if error.code != "unknown_run":
                    raise
        return self._policy_name or _DEFAULT_POLICY

    def get_policy(self) -> Flow[PolicyInfo]:
        name = yield from self.get_policy_name()
        return (yield from self.send_request("GET", f"/v1/policies/{name}", PolicyInfo))

    def list_policies(self) -> Flow[list[PolicyInfo]]:
        return (yield from self.send_request("GET", "/v1/policies", dict[str, list[PolicyInfo]]))["policies"]

    def list_environments(self) -> Flow[list[dict[str, Any]]]:
        response = yield from self.send_request("GET", "/v1/environments", dict[str, list[dict[str, Any]]])
        return response["environments"]

    def pause_policy(self, mode: str) -> Flow[PolicyInfo]:
        name = yield from self.get_policy_name()
        return (yield from self.send_request("POST", f"/v1/policies/{name}/pause", PolicyInfo, {"mode": mode}))

    def resume_policy(
        self, version: int | None, model: str | None, weights: str | os.PathLike[str] | None
    ) -> Flow[PolicyInfo]:
        """Resume generation. A `model` of None keeps the current adapter, and "" removes it."""
        name = yield from self.get_policy_name()
        body = {"version": version, "weights": weights and os.fspath(weights)}
        if model is not None:
            body["model"] = model or None
        return (yield from self.send_request("POST", f"/v1/policies/{name}/resume", PolicyInfo, body))

    def delete_run(self) -> Flow[None]:
        """Delete the run, and discard the client's state for it."""
        try:
            yield from self._send_with_retries("DELETE", self._run_path)
        except ServiceError as error:
            if error.code != "unknown_run":  # An earlier attempt may have deleted the run.
                raise
        self.run_id = None
        if self._policy_name not in (None, _DEFAULT_POLICY):
            self._deleted_run_settings = {"policy": self._policy_name}
        self._ack_tracker = AckTracker()

    def run_rollout(self, tasks: Iterable[TaskInput]) -> Flow[list[Group]]:
        """Submit `tasks`, collect and ack their groups, and return the groups in the order of `tasks`."""
        tracker = self._ack_tracker
        call_id = object()
        tracker.set_read_cursor(call_id, 0)
        try:
            receipt = yield from self.submit_tasks(tasks)
            # A duplicate task may have finished before the receipt's cursor.
            new_groups = yield from self._get_finished_groups(receipt.duplicates)
            groups_by_task_id: dict[str, Group] = {}
            expected_task_ids = set(receipt.task_ids)
            cursor = receipt.cursor
            had_empty_poll = False
            while True:
                for group in new_groups:
                    groups_by_task_id[group.task_id] = group
                    tracker.record_collected(group.seq)
                tracker.set_read_cursor(call_id, cursor)
                if tracker.has_unacked_groups or had_empty_poll:
                    # Unacked groups count toward max_ahead, so they can block the remaining tasks of this call.
                    yield from self._ack_collected_groups(tracker)
                    if tracker.claim_warning():
                        self._warn_acks_blocked(tracker.acked_cursor + 1, cursor)
                if len(groups_by_task_id) == len(expected_task_ids):
                    return [groups_by_task_id[task_id] for task_id in receipt.task_ids]
                page = yield from self.pull_page(cursor, None, LONG_POLL_S)
                new_groups = [group for group in page.groups if group.task_id in expected_task_ids]
                cursor = page.cursor
                if not page.groups and not had_empty_poll:
                    had_empty_poll = True
                    tracker.reset_warning()  # The run may stall days after the first warning.
        finally:
            tracker.remove_call(call_id)

    def _get_finished_groups(self, task_ids: list[str]) -> Flow[list[Group]]:
        groups = []
        for task_id in task_ids:
            state = yield from self.get_task_state(task_id, wait_s=0)
            if state.group:
                groups.append(state.group)
        return groups

    def _ack_collected_groups(self, tracker: AckTracker) -> Flow[None]:
        if tracker.get_ackable_cursor() == tracker.acked_cursor:  # Another reader may have acked the blocking group.
            run = yield from self.get_run_info()
            tracker.record_ack(run.acked)
        while tracker.get_ackable_cursor() > tracker.acked_cursor:
            run = yield from self.ack_groups(tracker.get_ackable_cursor())
            tracker.record_ack(run.acked)

    def _warn_acks_blocked(self, blocking_seq: int, cursor: int) -> None:
        logger.warning(
            f"rollout() cannot ack run {self.run!r}: group {blocking_seq} is from submit(), another client or an "
            "interrupted call, and is not acked. The run stalls once it reaches max_ahead or max_unacked_bytes. "
            f"Read such groups with stream() and ack them, or discard them with ack({cursor})."
        )

    def send_request(
        self,
        method: str,
        path: str,
        response_type: type[T],
        body: object = None,
        query: Mapping[str, Any] | None = None,
    ) -> Flow[T]:
        """Send a request with retries, and decode the response as `response_type`.

        `body` is sent as JSON. Items of `query` whose value is None are omitted.
        """
        response = yield from self._send_with_retries(method, path, body, query)
        try:
            return decode_response(response, response_type)
        except msgspec.DecodeError as error:
            raise FormatError(f"{self.url} did not respond as a rollout service of this release: {error}") from None

    def _send_with_retries(
        self, method: str, path: str, body: object = None, query: Mapping[str, Any] | None = None
    ) -> Flow[httpx.Response]:
        """Return a successful response. Retry for up to `patience_s`, counted from the first failure."""
        request = self._build_request(method, path, body, query or {})
        deadline: float | None = None
        failure_count = 0
        while True:
            outcome: httpx.Response | httpx.TransportError = yield request
            error: Exception
            if isinstance(outcome, httpx.TransportError):
                error = Unreachable(f"no answer from {self.url} for {self._retry_timeout_s:g} s: {outcome!r}")
                retry_after_s = 0
            elif outcome.is_success:
                return outcome
            else:
                error = parse_service_error(outcome)
                if outcome.status_code not in _RETRYABLE_STATUSES:
                    raise error
                retry_after_s = get_retry_after_s(outcome)
            failure_count += 1
            delay_s = max(compute_backoff_s(failure_count, _INITIAL_BACKOFF_S, _MAX_BACKOFF_S), retry_after_s)
            if deadline is None:
                deadline = time.monotonic() + self._retry_timeout_s
            if time.monotonic() + delay_s > deadline:
                raise error
            yield RetryDelay(delay_s)

    def _build_request(self, method: str, path: str, body: object, query: Mapping[str, Any]) -> httpx.Request:
        params = {name: value for name, value in query.items() if value is not None}
        content = None if body is None else encode_json_body(body)
        timeout = httpx.Timeout(_REQUEST_TIMEOUT_S + params.get("wait", 0), connect=_CONNECT_TIMEOUT_S)
        request = httpx.Request(method, f"{self.url}{path}", params=params, headers=self._headers, content=content)
        request.extensions["timeout"] = timeout.as_dict()
        return request
