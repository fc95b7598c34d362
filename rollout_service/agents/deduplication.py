"""Distinguishes a retry, which shares the response of its first attempt, from a new request with an equal body."""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import ApiError
from .formats.base import AgentRequest, AgentResponse
from .session import AgentSession


@dataclass(eq=False)
class PendingRequest:
    """One turn that an agent requested, shared by the first HTTP request and its retries."""

    task: asyncio.Task[AgentResponse | ApiError]
    retry_count: int
    """The retry count in the header of the latest HTTP request."""
    connection_count: int = 0
    is_delivered: bool = False

    @property
    def is_abandoned(self) -> bool:
        """Whether every client disconnected before the response was delivered."""
        return not (self.connection_count or self.is_delivered)

    @contextlib.contextmanager
    def track_connection(self) -> Iterator[None]:
        """Count one connection as waiting for the response inside this context."""
        self.connection_count += 1
        try:
            yield
        finally:
            self.connection_count -= 1

    def record_retry(self, retry_count: int) -> None:
        """Record that a retry with `retry_count` was matched to this request."""
        self.retry_count = retry_count

    def mark_delivered(self) -> None:
        """Record that the response is being sent to a client."""
        self.is_delivered = True


class RequestDeduplicator:
    """Tracks the requests of `session`. It retains one entry per turn, so `max_turns` bounds its size."""

    def __init__(self, session: AgentSession) -> None:
        self.session = session
        self._requests_by_digest: dict[bytes, list[PendingRequest]] = {}

    def get_or_start(self, request: AgentRequest, body: bytes, retry_count: int) -> PendingRequest:
        """Return the earlier request that `request` retries, or start a new turn for it.

        Args:
            request: The parsed request.
            body: Its HTTP body. Only requests with equal bodies can be retries of each other.
            retry_count: The count in the SDK's retry header. A retry by the agent's own code has 0, and is recognized
                because the client of the first attempt has disconnected.
        """
        digest = hashlib.sha256(body).digest()
        equal_requests = self._requests_by_digest.setdefault(digest, [])
        candidates = [earlier for earlier in reversed(equal_requests) if retry_count or earlier.is_abandoned]
        if candidates:
            # Prefer an abandoned request, then one with a lower retry count, then the most recent.
            pending = min(
                candidates, key=lambda earlier: (not earlier.is_abandoned, earlier.retry_count >= retry_count)
            )
            pending.record_retry(retry_count)
            return pending

        def remove_if_failed(task: asyncio.Task[AgentResponse | ApiError]) -> None:
            if task.cancelled() or isinstance(task.result(), ApiError):
                equal_requests.remove(pending)
                if not equal_requests:
                    del self._requests_by_digest[digest]

        pending = PendingRequest(self.session.start_turn(request), retry_count)
        equal_requests.append(pending)
        pending.task.add_done_callback(remove_if_failed)
        return pending
