"""Tracks how far `rollout` may ack.

An ack covers all earlier groups, so `rollout` must stop before the first group that it did not collect itself.
"""


class AckTracker:
    """The ack state that all `rollout` calls of one client share. The calls may overlap."""

    def __init__(self) -> None:
        self.acked_cursor = 0
        self._collected_seqs: set[int] = set()
        self._read_cursors: dict[object, int] = {}
        self._has_warned = False

    @property
    def has_unacked_groups(self) -> bool:
        """Whether a call has collected a group that is not acked yet."""
        return bool(self._collected_seqs)

    def set_read_cursor(self, call_id: object, cursor: int) -> None:
        """Record that the call `call_id` is in progress and has read the run up to `cursor`."""
        self._read_cursors[call_id] = cursor

    def remove_call(self, call_id: object) -> None:
        """Record that the call `call_id` has ended."""
        del self._read_cursors[call_id]

    def record_ack(self, cursor: int) -> None:
        """Record that the service reports the run as acked up to `cursor`."""
        if cursor > self.acked_cursor:
            self.acked_cursor = cursor
            self._collected_seqs = {seq for seq in self._collected_seqs if seq > cursor}

    def record_collected(self, seq: int) -> None:
        """Record that a call has collected the group `seq`."""
        if seq > self.acked_cursor:
            self._collected_seqs.add(seq)

    def get_ackable_cursor(self) -> int:
        """Return the highest cursor up to which every group is acked or collected."""
        cursor = self.acked_cursor
        while cursor + 1 in self._collected_seqs:
            cursor += 1
        return cursor

    def is_blocked(self) -> bool:
        """Return whether every call has read past the first unacked group, and none has collected it."""
        return self.get_ackable_cursor() == self.acked_cursor < min(self._read_cursors.values())

    def claim_warning(self) -> bool:
        """Return True if the caller should warn that acks are blocked. This is once only, until `reset_warning`."""
        if self._has_warned or not self.is_blocked():
            return False
        self._has_warned = True
        return True

    def reset_warning(self) -> None:
        """Allow one more warning."""
        self._has_warned = False
