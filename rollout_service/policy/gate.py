"""The gates that every generation passes, and that tell it which version of its policy it samples from."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator

from .state import Policy

_ANNOUNCEMENT_HISTORY_LENGTH = 1024


class PolicyGate:
    """Blocks new generations while one policy is paused, or while this replica's lease has expired."""

    def __init__(self, policy: Policy, lease_expiry: float = math.inf) -> None:
        self.policy = policy
        self._opened = asyncio.Event()
        self._lease_expiry = lease_expiry
        self._announcements: deque[tuple[int, int]] = deque(maxlen=_ANNOUNCEMENT_HISTORY_LENGTH)

    @property
    def is_open(self) -> bool:
        """Reads the clock, because a timer might fire only after a frozen process had already sent a request."""
        return not self.policy.paused and time.monotonic() < self._lease_expiry

    def set_policy(self, policy: Policy) -> None:
        if policy.epoch != self.policy.epoch and not policy.model:
            self._announcements.append((policy.epoch, policy.version))
        self.policy = policy
        self._opened.set()

    def was_announced(self, version: int, after_epoch: int) -> bool:
        """Return whether the policy got full weights as `version` in an epoch after `after_epoch`."""
        return any(epoch > after_epoch and announced == version for epoch, announced in self._announcements)

    def extend_lease(self, expiry: float) -> None:
        self._lease_expiry = expiry
        self._opened.set()

    async def wait_until_open(self) -> None:
        while not self.is_open:
            self._opened.clear()
            await self._opened.wait()


class PolicyRegistry:
    """This replica's gates, one for each policy."""

    def __init__(self) -> None:
        self._gates: dict[str, PolicyGate] = {}
        self._lease_expiry = math.inf

    def __iter__(self) -> Iterator[Policy]:
        return (gate.policy for gate in self._gates.values())

    @property
    def is_lease_expired(self) -> bool:
        return time.monotonic() >= self._lease_expiry

    def get_gate(self, name: str) -> PolicyGate:
        return self._gates[name]

    def set_policies(self, policies: dict[str, Policy]) -> None:
        """Replace the registered policies by `policies`, which are keyed by name."""
        self._gates = {
            name: self._gates.get(name) or PolicyGate(policy, self._lease_expiry) for name, policy in policies.items()
        }
        for name, policy in policies.items():
            self._gates[name].set_policy(policy)

    def extend_lease(self, expiry: float) -> None:
        """Keep the gates open until the monotonic time `expiry`. After it, a pause no longer waits for this replica."""
        self._lease_expiry = expiry
        for gate in self._gates.values():
            gate.extend_lease(expiry)
