"""The delay between attempts, for every retry loop of the client and the service."""

import random

_MAX_DOUBLINGS = 32


def compute_backoff_s(failure_count: int, initial_s: float, max_s: float) -> float:
    """Return the seconds to wait after `failure_count` consecutive failures, counted from 1.

    The delay starts at `initial_s` and doubles up to `max_s`. Jitter then shortens it by up to a half, so that callers
    that failed together do not retry together.
    """
    delay_s = min(initial_s * 2.0 ** min(failure_count - 1, _MAX_DOUBLINGS), max_s)
    return delay_s * random.uniform(0.5, 1.0)
