"""Inference engines: token ids in, sampled ids and logprobs out.

To add a kind of engine, implement `protocol.Engine` in a package of its own, and create it in `factory.create_engine`.
"""

from .pool import EnginePool
from .protocol import Engine, EngineInfo, GenerationOutput, GenerationRequest

__all__ = ["Engine", "EngineInfo", "EnginePool", "GenerationOutput", "GenerationRequest"]
