"""The parts of SGLang's responses that the service reads."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

TokenLogprob = tuple[float, int, str | None]
"""A logprob, its token id, and the token's text if that was requested."""


class SglangFinishReason(Struct, gc=False):
    """Why a generation ended. `matched` is the stop token id or the stop string."""

    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    status_code: int | None = None
    message: str | None = None


class SglangWeightVersion(Struct, gc=False):
    """The label of the weights that sampled the output tokens before index `end`."""

    version: str | None
    end: int


class GenerateMetaInfo(Struct, gc=False):
    """The `meta_info` of a response of `/generate`."""

    finish_reason: SglangFinishReason
    output_token_logprobs: list[TokenLogprob] = []
    output_top_logprobs: list[list[TokenLogprob]] = []
    input_token_logprobs: list[tuple[float | None, int, str | None]] = []
    """The first item has no logprob."""
    cached_tokens: int | None = None
    prompt_tokens: int | None = None
    """Missing if the request was aborted while it was queued."""
    weight_version: str | None = None
    """The label at the time when the generation ended."""
    weight_versions: list[SglangWeightVersion] = []
    """The labels of the whole output. SGLang 0.5.15 does not report them."""


class GenerateResponse(Struct, gc=False):
    """The response of `/generate`."""

    output_ids: list[int]
    meta_info: GenerateMetaInfo
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")


class SglangDetokenizeResponse(Struct):
    """The response of `/detokenize`."""

    text: str


class ModelInfo(Struct):
    """The response of `/model_info`."""

    weight_version: str


class ServerIdentity(Struct):
    """The fields of `/server_info` that tell which program responds."""

    router_manager: bool = False
    version: str = "unknown"
    frontend: str = "python"
    """Reported from SGLang 1.0."""

    @property
    def release(self) -> tuple[int, ...]:
        """The first three numbers of `version`."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:3]))


class ServerInfo(ServerIdentity, kw_only=True):
    """The fields of `/server_info` that describe a server's limits and options."""

    served_model_name: str
    model_path: str
    """The initial checkpoint. SGLang 0.5.15 reports the last one that it loaded instead."""
    tokenizer_path: str | None = None
    max_req_input_len: int
    max_total_num_tokens: int
    """The KV capacity of one data-parallel rank."""
    page_size: int
    dp_size: int
    attn_dp_size: int = 1
    """Before SGLang 1.0, `dp_size` counts the data-parallel attention ranks too."""
    tokenizer_worker_num: int = 1
    enable_lora: bool | None = None
    enable_deterministic_inference: bool = False
    preferred_sampling_params: dict[str, Any] | None = None
    disaggregation_mode: str
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_accept_threshold_single: float = 1
    speculative_accept_threshold_acc: float = 1
    dllm_algorithm: str | None = None
    enable_strict_thinking: bool | None = None
    enable_watermark: bool | None = None
    """None if this version has no watermarks, and therefore rejects the sampling parameter `watermark`."""
    watermark_enforce_all: bool = False
    skip_tokenizer_init: bool = False
