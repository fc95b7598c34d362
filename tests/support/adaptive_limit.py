"""A baseline: the rule by which TRL 1.21's asynchronous trainer limits its episodes in flight."""

import math


class AdaptiveLimit:
    """A concurrency limit that decreases when the KV cache is nearly full, and increases when it has free capacity."""

    poll_interval_s = 5.0

    def __init__(self, cache_tokens, context_length):
        self.limit = max(1, cache_tokens // context_length)
        self._finished_count_at_change = 0

    def update_limit(self, cache_usage, queued_count, running_count, finished_count):
        """Adjust `limit` to the engine's `cache_usage` (0 to 1) and queue length, and to the episode counts."""
        has_full_turnover = finished_count - self._finished_count_at_change >= self.limit
        if cache_usage > 0.8 and running_count <= self.limit:
            self.limit = max(1, int(0.7 * self.limit))
            self._finished_count_at_change = finished_count
        elif cache_usage < 0.6 and not queued_count and has_full_turnover:
            self.limit = math.ceil(1.25 * self.limit)
            self._finished_count_at_change = finished_count
