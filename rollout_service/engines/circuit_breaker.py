"""Takes work away from an engine that passes its health check but fails its requests."""

import math

_FAILURE_THRESHOLD = 4
COOLDOWN_S = 5.0


class CircuitBreaker:
    """Opens after consecutive failures. After `COOLDOWN_S` it passes requests, and one more failure reopens it."""

    def __init__(self) -> None:
        self._failure_count = 0
        self._last_error = ""
        self._last_failure_time = -math.inf

    @property
    def problem(self) -> str | None:
        """Describes the failures, from the threshold until the next success."""
        if self._failure_count < _FAILURE_THRESHOLD:
            return None
        return f"it passes its health check, but keeps failing requests: {self._last_error}"

    def is_open(self, now: float) -> bool:
        return self._failure_count >= _FAILURE_THRESHOLD and now < self._last_failure_time + COOLDOWN_S

    def record_success(self) -> None:
        self._failure_count = 0

    def record_failure(self, error: str, now: float) -> bool:
        """Count a failure, and return whether it is the one that reaches the threshold."""
        self._failure_count += 1
        self._last_error = error
        self._last_failure_time = now
        return self._failure_count == _FAILURE_THRESHOLD
