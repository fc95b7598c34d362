"""An agent loop manager that stops a verl job whose episodes keep failing."""

from typing import Any

import ray
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ

from .verl import check_worker_health


class ServiceAgentLoopManager(AgentLoopManagerTQ):  # type: ignore[misc]
    """The manager of verl's v1 trainer, which also raises an error that persists in one of its workers.

    verl only logs an agent loop's exception, and its asynchronous modes then draw other rows without limit.
    """

    def generate_sequences(self, prompts: Any) -> None:
        """Dispatch `prompts` to the workers, unless one of them raises `AdapterError` in its health check."""
        ray.get([worker.__ray_call__.remote(check_worker_health) for worker in self.agent_loop_workers])
        super().generate_sequences(prompts)
