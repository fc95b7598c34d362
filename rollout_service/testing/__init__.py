"""A scripted vLLM server with fault injection, for testing the service, environments and trainers."""

from .faults import Fault
from .scripted_vllm import ScriptedTurn, ScriptedVllm, logprobs_of, tool_call

__all__ = ["Fault", "ScriptedTurn", "ScriptedVllm", "logprobs_of", "tool_call"]
