"""Serves external agents on a loopback endpoint, where each LLM request becomes one turn of an episode."""

from .driver import run_agent
from .server import AgentServer

__all__ = ["AgentServer", "run_agent"]
