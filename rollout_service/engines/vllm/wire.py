"""The parts of vLLM's responses that the service reads."""

import re
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from rollout_client.types import FloatArray, TokenIdArray

from ..protocol import EngineError, KVCacheInfo

START_TIME_METRIC = "process_start_time_seconds"
_START_TIME_PATTERN = re.compile(
    rb"^%b(?:\{.*\})? ([0-9.]+(?:e\+?[0-9]+)?)$" % START_TIME_METRIC.encode(), re.MULTILINE
)


class CompletionLogprobs(Struct, gc=False):
    """`top_logprobs` stays undecoded unless the task asked for it."""

    token_logprobs: list[float]
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")


class PromptLogprob(Struct, gc=False):
    """One candidate at one position of the prompt."""

    logprob: float


class VllmWeightVersion(Struct, gc=False):
    """The label of the weights that sampled the output tokens before index `end`."""

    version: str | None
    end: int


class CompletionChoice(Struct, gc=False):
    """One output of `/v1/completions`."""

    token_ids: list[int]
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "abort"]
    stop_reason: int | str | None = None
    weight_versions: list[VllmWeightVersion] | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None


class PromptTokenDetails(Struct, gc=False):
    """Present if vLLM runs with `--enable-prompt-tokens-details`."""

    cached_tokens: int | None = None


class CompletionUsage(Struct, gc=False):
    """The engine's count of the prompt's tokens."""

    prompt_tokens: int
    prompt_tokens_details: PromptTokenDetails | None = None


class CompletionResponse(Struct, gc=False):
    """The response of `/v1/completions`."""

    choices: tuple[CompletionChoice]
    usage: CompletionUsage | None = None


class ProbeLogprobs(Struct):
    """The candidates at each position of a probe's output."""

    top_logprobs: list[dict[str, float]]


class ProbeChoice(Struct):
    """The output of a probe, of which the text is read too."""

    text: str
    token_ids: list[int]
    logprobs: ProbeLogprobs


class ProbeResponse(Struct):
    """The response of `/v1/completions` to a probe."""

    choices: tuple[ProbeChoice]


class VllmDetokenizeResponse(Struct):
    """The response of `/detokenize`."""

    prompt: str


class PauseState(Struct):
    """The response of `/is_paused`."""

    is_paused: bool


class WeightInfo(Struct):
    """The response of `/weight_info`."""

    weight_version: str | None


class RouterWorkers(Struct):
    """The response of vllm-router's `/list_workers`."""

    urls: list[str]


class CacheConfig(Struct):
    """The KV cache of one data-parallel rank."""

    block_size: int | None = None
    kv_cache_size_tokens: int | None = None


class ParallelConfig(Struct):
    """The data-parallel ranks. With external or hybrid load balancing, a server addresses only its local ones."""

    data_parallel_size: int = 1
    data_parallel_size_local: int = 1
    data_parallel_external_lb: bool = False
    data_parallel_hybrid_lb: bool = False


class SpeculativeConfig(Struct):
    """The options of speculative decoding."""

    rejection_sample_method: str = "standard"


class VllmConfig(Struct):
    """A server's configuration."""

    cache_config: CacheConfig = msgspec.field(default_factory=CacheConfig)
    parallel_config: ParallelConfig = msgspec.field(default_factory=ParallelConfig)
    speculative_config: SpeculativeConfig | None = None
    lora_config: dict[str, object] | None = None

    def get_cache_info(self) -> tuple[KVCacheInfo, ...]:
        token_count = self.cache_config.kv_cache_size_tokens
        block_tokens = self.cache_config.block_size
        if not (token_count and block_tokens):
            return ()
        parallel = self.parallel_config
        is_local = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
        rank_count = parallel.data_parallel_size_local if is_local else parallel.data_parallel_size
        return _make_cache_info([(token_count, block_tokens)] * rank_count)


class VllmServerInfo(Struct):
    """The response of `/server_info?config_format=json`."""

    vllm_config: VllmConfig


def parse_process_start_time(metrics: bytes) -> float | None:
    """Return the start time in the text of `/metrics`. A server with several API processes reports none."""
    match = _START_TIME_PATTERN.search(metrics)
    return float(match[1]) if match else None


def parse_top_logprobs(logprobs: CompletionLogprobs) -> list[list[tuple[int, float]]]:
    """Return pairs of token id and logprob for each position. A row also has the sampled token if it ranks lower."""
    try:
        rows = msgspec.json.decode(logprobs.top_logprobs, type=list[dict[str, float]])
        return [[(int(name.partition("token_id:")[2]), value) for name, value in row.items()] for row in rows]
    except ValueError as error:
        raise EngineError(f"invalid top_logprobs: {error}") from None


def parse_prompt_logprobs(choice: CompletionChoice, scored_ids: TokenIdArray) -> FloatArray:
    """Return the logprobs of `scored_ids`, the last tokens of the prompt. Those that are missing are omitted."""
    rows = (choice.prompt_logprobs or [])[-len(scored_ids) :]
    pairs = zip(rows, scored_ids.tolist(), strict=False)
    return np.array([row[token].logprob for row, token in pairs if row and token in row], np.float32)


def parse_cache_info(metrics: str) -> tuple[KVCacheInfo, ...]:
    """Return the KV caches that the text of `/metrics` describes.

    `num_gpu_blocks` is not used, because it is summed over ranks, and counts each layer group of a hybrid model.
    """
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith("vllm:cache_config_info"))
    try:
        label_sets = [sample.labels for family in text_string_to_metric_families(lines) for sample in family.samples]
        sizes = {
            int(labels.get("engine", 0)): (int(labels["kv_cache_size_tokens"]), int(labels["block_size"]))
            for labels in label_sets
        }
    except (KeyError, ValueError):
        return ()
    # With hybrid load balancing, the labels are global ranks, but a request names its rank by the local index.
    return _make_cache_info([size for _, size in sorted(sizes.items())])


def _make_cache_info(sizes: list[tuple[int, int]]) -> tuple[KVCacheInfo, ...]:
    """Return a cache for each rank, given its capacity in tokens and its block size."""
    return tuple(
        KVCacheInfo(max(1, token_count // block_tokens), block_tokens, rank if len(sizes) > 1 else None)
        for rank, (token_count, block_tokens) in enumerate(sizes)
    )
