"""The interface of an engine: its requests, its outputs and its errors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from rollout_client.token_buffer import TopCandidates
from rollout_client.types import FloatArray, LogprobMode, TokenIdArray

from ..policy.engine_record import EngineIdentity
from ..policy.state import Policy
from ..task import Sampling

EngineHealth = Literal["up", "paused", "down"]
"""`paused` means that the trainer has paused the engine itself, or put it to sleep."""


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """A request to sample at most `max_tokens` tokens after `prompt`."""

    prompt: TokenIdArray
    max_tokens: int
    sampling: Sampling
    seed: int
    stop_ids: tuple[int, ...]
    scored_token_count: int = 0
    """Also return the logprobs of this many tokens at the end of the prompt."""


class WeightVersionSpan(NamedTuple):
    """The engine's own label for the weights that sampled the output tokens before index `end`."""

    end: int
    version: str


@dataclass(frozen=True, slots=True)
class GenerationOutput:
    """An engine's response, before `validation.validate_generation` has checked it."""

    ids: TokenIdArray
    logprobs: FloatArray
    finish_reason: Literal["stop", "length", "abort"]
    stopped_by_string: bool = False
    weight_versions: tuple[WeightVersionSpan, ...] = ()
    top: TopCandidates | None = None
    prompt_logprobs: FloatArray | None = None
    """The logprobs of the request's scored tokens."""
    cached_tokens: int | None = None


class KVCacheInfo(NamedTuple):
    """The size of a KV cache, as its engine reports it."""

    block_count: int
    block_tokens: int | None
    """The tokens in one block, or None if a block holds a whole sequence."""
    rank: int | None = None


@dataclass(frozen=True)
class EngineInfo:
    """What an engine reports about itself when the service connects."""

    model: str
    context_length: int
    logprob_modes: frozenset[str]
    caches: tuple[KVCacheInfo, ...] = ()
    """One for each data-parallel rank. Empty if the engine does not report its capacity."""

    def get_logprob_mode(self, sampling: Sampling) -> LogprobMode:
        """Return the kind of logprobs that `sampling` gets. Raise ValueError if it is not the requested kind."""
        if sampling.temperature == 0:
            return "greedy"
        if sampling.logprobs in self.logprob_modes or not sampling.changes_distribution:
            return sampling.logprobs
        if sampling.logprobs == "raw":
            raise ValueError("the task asks for raw logprobs, but vLLM runs with --logprobs-mode processed_logprobs")
        raise ValueError(
            "these values change the sampling distribution, but the engine reports the logprobs of the unmodified one. "
            'Start vLLM with --logprobs-mode processed_logprobs, or accept that with "logprobs": "raw"'
        )


class EngineError(Exception):
    """The request failed, or its response cannot be trusted. A retry may succeed."""


class EngineBusyError(EngineError):
    """The engine is paused or full, and sampled nothing."""


class EngineUnavailableError(EngineBusyError):
    """The engine answered that it takes no requests at present."""


class WeightMismatchError(EngineError):
    """The response may come from other weights than the engine was known to hold."""


class EngineRejectedError(Exception):
    """The engine will never accept this request."""


class Engine(Protocol):
    """A client of one inference engine."""

    name: str

    async def connect(self) -> EngineInfo:
        """Raise EngineError while the engine is not up, and SetupError if it is incompatible with the service."""

    async def check_health(self) -> EngineHealth: ...

    async def generate(self, request: GenerationRequest, policy: Policy, rank: int | None = None) -> GenerationOutput:
        """Sample from `policy` on the data-parallel `rank`. Cancelling this call also ends the request."""

    async def abort_requests(self, policy_name: str) -> bool:
        """End this client's generations of a policy early, with their tokens so far. Return False if it cannot."""

    async def fetch_identity(self) -> EngineIdentity:
        """Return the evidence of which weights the engine holds. This works before `connect`, and during a pause."""

    async def fetch_process_start_time(self) -> float | None: ...

    async def set_weight_label(self, label: str) -> None:
        """Set the label that later tokens carry. Raise EngineRejectedError, naming the flag, if that is disabled."""

    async def load_weights(self, directory: Path | None) -> None:
        """Replace the full weights by those in `directory`, or by the initial ones if it is None.

        EngineRejectedError means that the weights are unchanged. After EngineError they may be partly replaced.
        """

    async def load_adapter(self, name: str, directory: Path) -> None:
        """Serve the LoRA adapter in `directory` as `name`, or raise EngineRejectedError."""

    async def unload_adapter(self, name: str) -> None: ...

    async def disconnect(self) -> None:
        """Release the connection's resources. `connect` may be called again."""
