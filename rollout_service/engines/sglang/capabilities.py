"""Determines from an SGLang server's options which requests it can sample exactly."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from rollout_client.types import LogprobMode

from ...errors import SetupError
from ...task import Sampling
from ..protocol import EngineInfo, KVCacheInfo
from ..server_checks import UpdateSupport
from . import wire

TEMPERED = "tempered"
UNTEMPERED = "untempered"
_ORIGINAL_LOGPROB_VARIABLE = "SGLANG_RETURN_ORIGINAL_LOGPROB=1"
_MIN_RELEASE = (0, 5, 15)
_EXACT_SPECULATIVE_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
"""These verify draft tokens against the target model's distribution, and return its logprobs."""


@dataclass(frozen=True)
class SglangEngineInfo(EngineInfo):
    """SGLang computes logprobs after penalties and before truncation. Only the effect of temperature is optional."""

    is_speculative: bool = False

    def get_logprob_mode(self, sampling: Sampling) -> LogprobMode:
        wants_raw = sampling.logprobs == "raw"
        includes_temperature = TEMPERED in self.logprob_modes
        has_penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        is_truncated = sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0
        if sampling.repetition_penalty > 2:
            raise ValueError("SGLang takes a repetition_penalty of at most 2")
        if wants_raw and has_penalties:
            raise ValueError("SGLang's logprobs always include penalties, so they cannot be raw. Drop the penalties")
        if self.is_speculative and (has_penalties or sampling.min_p > 0):
            raise ValueError(
                "SGLang's speculative decoding applies penalties and min_p inexactly. "
                "Drop these, or start it without --speculative-algorithm"
            )
        if sampling.temperature == 0:
            return "greedy"
        if is_truncated and not wants_raw:
            hint = (
                f", from an SGLang started with {_ORIGINAL_LOGPROB_VARIABLE}"
                if includes_temperature and sampling.temperature != 1
                else ""
            )
            raise ValueError(
                "SGLang's logprobs ignore top_p, top_k and min_p. "
                f'Drop these, or accept those of the unmodified distribution with "logprobs": "raw"{hint}'
            )
        if sampling.temperature != 1 and wants_raw and includes_temperature:
            raise ValueError(
                f"SGLang's logprobs include the temperature. For raw ones, start it with {_ORIGINAL_LOGPROB_VARIABLE}"
            )
        if sampling.temperature != 1 and not wants_raw and not includes_temperature:
            raise ValueError(
                f"SGLang's logprobs ignore the temperature. Start it without {_ORIGINAL_LOGPROB_VARIABLE}"
                + ("" if has_penalties else ', or accept that with "logprobs": "raw"')
            )
        return sampling.logprobs


def parse_server_info(name: str, response: bytes, sent_fields: Collection[str]) -> wire.ServerInfo:
    """Decode `/server_info`. Raise SetupError if the server's tokens or logprobs could be inexact."""
    try:
        _check_identity(name, msgspec.json.decode(response, type=wire.ServerIdentity))
        server = msgspec.json.decode(response, type=wire.ServerInfo)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{name} does not answer as SGLang does. /server_info: {error}") from None
    overridden_fields = sorted(set(server.preferred_sampling_params or ()) - set(sent_fields))
    algorithm = server.speculative_algorithm
    unsupported = {
        "--disaggregation-mode": server.disaggregation_mode != "null",
        f"--speculative-algorithm {algorithm}": algorithm not in (None, *_EXACT_SPECULATIVE_ALGORITHMS),
        "--speculative-accept-threshold-single": algorithm and server.speculative_accept_threshold_single != 1,
        "--speculative-accept-threshold-acc": algorithm and server.speculative_accept_threshold_acc != 1,
        # Each worker has its own weight label and its own list of adapters.
        "--tokenizer-worker-num": server.tokenizer_worker_num > 1,
        "--dllm-algorithm": server.dllm_algorithm,
        "--enable-strict-thinking": server.enable_strict_thinking,
        "--skip-tokenizer-init": server.skip_tokenizer_init,
        "enforce_all in --watermark-config": server.watermark_enforce_all,
        f"{', '.join(overridden_fields)} in --preferred-sampling-params": overridden_fields,
    }
    options = [option for option, is_set in unsupported.items() if is_set]
    if options:
        raise SetupError(f"{name} cannot give exact tokens and logprobs; start it without {' and '.join(options)}")
    return server


def make_engine_info(server: wire.ServerInfo, logprob_mode: str) -> SglangEngineInfo:
    token_count = server.max_total_num_tokens
    page_size = server.page_size
    rank_count = server.dp_size * server.attn_dp_size
    # The longest prompt is one token shorter than the context. SGLang must accept it and have capacity for that token:
    # it rounds the prompt up to pages, and keeps one page free.
    context = min(server.max_req_input_len + 1, token_count - 2 * page_size)
    caches = tuple(
        KVCacheInfo(token_count // page_size, page_size, rank if rank_count > 1 else None) for rank in range(rank_count)
    )
    return SglangEngineInfo(
        server.served_model_name,
        context,
        frozenset({logprob_mode}),
        caches,
        is_speculative=server.speculative_algorithm is not None,
    )


def get_update_support(server: wire.ServerInfo) -> UpdateSupport:
    """Return which weight updates the options of `server` allow. Its label always reveals a restart."""
    checkpoint_problem = None
    draft_path = server.speculative_draft_model_path
    if server.speculative_algorithm and draft_path not in (None, server.model_path, server.tokenizer_path):
        checkpoint_problem = (
            "SGLang would load the checkpoint into its draft model too; start it without --speculative-draft-model-path"
        )
    adapter_problem = None
    if not server.enable_lora or server.dp_size > 1:
        adapter_problem = "start SGLang with --enable-lora, --max-lora-rank, --lora-target-modules and --dp-size 1"
    return UpdateSupport(checkpoint_problem, adapter_problem)


def _check_identity(name: str, identity: wire.ServerIdentity) -> None:
    if identity.router_manager:
        raise SetupError(
            f"{name} is an sglang-router, which hides its workers' limits and forwards no abort. "
            "Give each worker as an engine; the router lists them at /workers"
        )
    # SGLang ignores request fields that it does not know, so an older one might silently drop the cache salt.
    if identity.release < _MIN_RELEASE:
        raise SetupError(f"{name} has version {identity.version}, but SGLang 0.5.15 or later is needed")
    if identity.frontend != "python":
        raise SetupError(f"{name} does not run SGLang's Python front end; start it without SGLANG_RUST_SERVER")
