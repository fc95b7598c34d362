"""The client of a server of SGLang 0.5.15 or later. It sends and receives token ids through `/generate`."""

import asyncio
import itertools
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from rollout_client.types import FloatArray

from ...chat.tokenizer import Tokenizer
from ...engine_spec import SGLANG_PREFIX
from ...errors import SetupError
from ...policy.engine_record import DEFAULT_LABEL, EngineIdentity
from ...policy.state import Policy
from ...task import Sampling
from ..http import (
    LOAD_TIMEOUT,
    NO_TIMEOUT,
    PROBE_TIMEOUT,
    EngineHttpClient,
    EngineHttpError,
    encode_request_body,
    make_generation_error,
    make_setup_error,
)
from ..protocol import (
    EngineBusyError,
    EngineError,
    EngineHealth,
    EngineInfo,
    EngineRejectedError,
    GenerationOutput,
    GenerationRequest,
    WeightMismatchError,
    WeightVersionSpan,
)
from ..server_checks import (
    PROBE_PROMPT,
    UpdateSupport,
    check_prompt,
    convert_token_ids,
    fetch_model_names,
    has_same_tokenizer,
    make_tokenizer_mismatch_error,
    select_top_logprobs,
)
from . import wire
from .capabilities import TEMPERED, UNTEMPERED, get_update_support, make_engine_info, parse_server_info

_MAX_CONCURRENT_ABORTS = 64
_PROBE_TEMPERATURE = 4
_SPECULATION_PROBE_TOKENS = 12
_CACHE_SALT_RELEASE = (0, 5, 20)
"""From this release on, `/generate` has `cache_salt`, and a reload does not change `/server_info`."""


class SglangEngine:
    """The `Engine` for the SGLang server at `url`."""

    def __init__(self, url: str, tokenizer: Tokenizer, api_key: str | None) -> None:
        self._http = EngineHttpClient(url, api_key)
        self._tokenizer = tokenizer
        self.name = SGLANG_PREFIX + self._http.name
        self._server: wire.ServerInfo
        """The server's options, which `connect` reads."""
        self._has_ready_route = True
        self._label: str | None = None
        """The weight label that the server was last seen to have."""
        self._initial_weights: str | None = None
        """The checkpoint that the server reported when `connect` last found it with its initial label."""
        self._probe = GenerationRequest(tokenizer.encode_text(PROBE_PROMPT), 1, Sampling(), 0, ())
        self._inflight_ids: dict[str, str] = {}
        """The policy name of each request in flight."""
        # An abort matches ids by prefix, so all ids have the same length.
        self._request_ids = map(f"{secrets.token_hex(6)}-{{:016x}}".format, itertools.count())

    async def connect(self) -> EngineInfo:
        try:
            self._server = await self._fetch_server_info()
            model = self._server.served_model_name
            await self._check_readiness()  # A paused server would block the probes.
            if not await has_same_tokenizer(self._http, model, self._tokenizer, self._detokenize):
                raise make_tokenizer_mismatch_error(self.name, model)
            if self._server.speculative_algorithm:
                await self._check_speculative_sampling()
            if (await self.fetch_identity()).label == DEFAULT_LABEL:
                self._initial_weights = self._server.model_path
            return make_engine_info(self._server, await self._detect_logprob_mode())
        except EngineHttpError as error:
            raise make_setup_error(error, self.name, "SGLang") from None

    async def check_health(self) -> EngineHealth:
        # `/health` generates a token, so it times out during a pause, and the server then marks itself unhealthy.
        if not self._has_ready_route:
            return "up" if await self._http.probe("/model_info") == 200 else "down"
        status = await self._http.probe("/ready")
        return "up" if status == 200 else "paused" if status == 503 else "down"

    async def generate(self, request: GenerationRequest, policy: Policy, rank: int | None = None) -> GenerationOutput:
        request_id = next(self._request_ids)
        adapter = None if policy.model == self._server.served_model_name else policy.model
        scored_count = request.scored_token_count
        start_label = self._label
        fields = {
            "rid": request_id,
            "sampling_params": self._get_sampling_params(request),
            "return_logprob": True,
            # From this index on, the prompt bypasses the prefix cache.
            "logprob_start_len": len(request.prompt) - scored_count - 1 if scored_count else -1,
            "top_logprobs_num": request.sampling.top_logprobs,
            "return_prompt_token_ids": True,
            self._get_salt_field(): policy.salt,
            "lora_path": adapter,
            "routed_dp_rank": rank,
        }
        body, prompt_slice = encode_request_body("input_ids", request.prompt, fields)
        self._inflight_ids[request_id] = policy.name
        try:
            response = await self._http.request_json("/generate", body, wire.GenerateResponse, NO_TIMEOUT)
        except EngineHttpError as error:
            # A trainer may unload an adapter before it calls `resume` with the next one. SGLang has no code for that.
            if adapter and any(phrase in str(error) for phrase in ("never been loaded", "no longer loaded")):
                raise WeightMismatchError(str(error)) from None
            raise make_generation_error(error) from None
        finally:
            del self._inflight_ids[request_id]
        return _parse_generation(response, request, body[prompt_slice], start_label)

    async def abort_requests(self, policy_name: str) -> bool:
        # There is one call for each id, since `abort_all` would also end other clients' requests.
        ids = [request_id for request_id, name in self._inflight_ids.items() if name == policy_name]
        for start in range(0, len(ids), _MAX_CONCURRENT_ABORTS):
            if not all(await asyncio.gather(*map(self._abort_request, ids[start : start + _MAX_CONCURRENT_ABORTS]))):
                return False
        return True

    async def fetch_identity(self) -> EngineIdentity:
        self._http.open()
        info = await self._http.request_json("/model_info", None, wire.ModelInfo, PROBE_TIMEOUT)
        self._label = info.weight_version
        return EngineIdentity(info.weight_version, None, await fetch_model_names(self._http))

    async def fetch_update_support(self) -> UpdateSupport:
        return get_update_support(await self._fetch_server_info())

    async def fetch_process_start_time(self) -> float | None:
        return None

    async def set_weight_label(self, label: str) -> None:
        await self._http.request_bytes("/update_weight_version", {"new_version": label, "abort_all_requests": False})
        self._label = label

    async def load_weights(self, directory: Path | None) -> None:
        server = await self._fetch_server_info()
        if problem := get_update_support(server).checkpoint_problem:
            raise EngineRejectedError(problem)
        initial_weights = server.model_path if server.release >= _CACHE_SALT_RELEASE else self._initial_weights
        path = str(directory) if directory else initial_weights
        if path is None:
            raise EngineRejectedError(
                f"SGLang {server.version} no longer reports its initial checkpoint; restart it, or pass weights"
            )
        # SGLang waits for running requests, loads, and flushes its prefix cache. It keeps its label. If `success` is
        # false, the status is 400, and the weights may be partly replaced.
        await self._http.request_bytes("/update_weights_from_disk", {"model_path": path}, LOAD_TIMEOUT)

    async def load_adapter(self, name: str, directory: Path) -> None:
        body = {"lora_name": name, "lora_path": str(directory)}
        try:
            await self._http.request_bytes("/load_lora_adapter", body, LOAD_TIMEOUT)
        except EngineHttpError as error:
            problem = (await self.fetch_update_support()).adapter_problem
            raise EngineRejectedError(f"{error}; {problem}" if problem else str(error)) from None

    async def unload_adapter(self, name: str) -> None:
        await self._http.request_bytes("/unload_lora_adapter", {"lora_name": name}, LOAD_TIMEOUT)

    async def disconnect(self) -> None:
        await self._http.close()

    async def _fetch_server_info(self) -> wire.ServerInfo:
        self._http.open()
        response = await self._http.request_bytes("/server_info", None)
        return parse_server_info(self.name, response, {*_get_common_sampling_params(self._probe), "watermark"})

    async def _check_readiness(self) -> None:
        """Raise EngineError if `/ready` fails. SGLang 0.5.15 lacks that route, so its pauses cannot be detected."""
        try:
            await self._http.request_bytes("/ready", None, PROBE_TIMEOUT)
            self._has_ready_route = True
        except EngineHttpError as error:
            if error.status != 404:
                raise
            self._has_ready_route = False

    def _get_salt_field(self) -> str:
        return "cache_salt" if self._server.release >= _CACHE_SALT_RELEASE else "extra_key"

    def _get_sampling_params(self, request: GenerationRequest) -> dict[str, Any]:
        params = _get_common_sampling_params(request)
        if self._server.enable_watermark is not None:
            params["watermark"] = {"enabled": False}
        # A seed selects a slower sampler. In deterministic mode, all requests without one share the seed 42.
        if request.sampling.seed is not None or self._server.enable_deterministic_inference:
            params["sampling_seed"] = request.seed
        return params

    async def _abort_request(self, request_id: str) -> bool:
        try:
            await self._http.request_bytes("/abort_request", {"rid": request_id}, PROBE_TIMEOUT)
        except EngineError:
            return False
        return True

    async def _detokenize(self, ids: list[int]) -> str:
        body = {"model": self._server.served_model_name, "tokens": ids, "skip_special_tokens": False}
        return (await self._http.request_json("/detokenize", body, wire.SglangDetokenizeResponse)).text

    async def _detect_logprob_mode(self) -> str:
        """Return whether logprobs include the temperature, which then divides the differences between them."""
        spread = await self._measure_logprob_spread(1)
        tempered_spread = await self._measure_logprob_spread(_PROBE_TEMPERATURE)
        for mode, expected in ((TEMPERED, spread / _PROBE_TEMPERATURE), (UNTEMPERED, spread)):
            if expected / 1.5 < tempered_spread < expected * 1.5:
                return mode
        raise SetupError(f"probe requests do not show whether the logprobs of {self.name} include the temperature")

    async def _measure_logprob_spread(self, temperature: float) -> float:
        meta_info = await self._send_probe(20, temperature=temperature)
        values = [value for row in meta_info.output_top_logprobs[:1] for value, _, _ in row]
        return max(values, default=0) - min(values, default=0)

    async def _check_speculative_sampling(self) -> None:
        """Raise SetupError if draft tokens are verified greedily at any temperature, as on AMD GPUs and NPUs."""
        meta_info = await self._send_probe(
            1, temperature=_PROBE_TEMPERATURE, max_new_tokens=_SPECULATION_PROBE_TOKENS, ignore_eos=True
        )
        # The first token comes from the prefill, which does not speculate.
        rows = zip(meta_info.output_token_logprobs[1:], meta_info.output_top_logprobs[1:], strict=False)
        if all(sampled[0] >= candidate[0] for sampled, candidates in rows for candidate in candidates):
            raise SetupError(
                f"{self.name} decodes greedily at temperature {_PROBE_TEMPERATURE}; "
                "start it without --speculative-algorithm"
            )

    async def _send_probe(self, top_count: int, **sampling_overrides: float) -> wire.GenerateMetaInfo:
        body = {
            "input_ids": self._probe.prompt.tolist(),
            "sampling_params": self._get_sampling_params(self._probe) | sampling_overrides,
            "return_logprob": True,
            "top_logprobs_num": top_count,
            # All probes then miss the prefix cache, and are computed alike.
            self._get_salt_field(): secrets.token_hex(16),
        }
        meta_info = (await self._http.request_json("/generate", body, wire.GenerateResponse)).meta_info
        if meta_info.finish_reason.type == "abort":
            raise EngineBusyError("it aborted a probe request")
        return meta_info


def _get_common_sampling_params(request: GenerationRequest) -> dict[str, Any]:
    # Every field is sent, since `--preferred-sampling-params` fills missing ones.
    sampling = request.sampling
    return {
        "max_new_tokens": request.max_tokens,
        "min_new_tokens": 0,
        "n": 1,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "stop": sampling.stop,
        "stop_token_ids": request.stop_ids,
        "ignore_eos": False,
        "skip_special_tokens": False,
    }


def _parse_generation(
    response: wire.GenerateResponse, request: GenerationRequest, prompt_json: bytes, start_label: str | None
) -> GenerationOutput:
    meta_info = response.meta_info
    ids = response.output_ids
    finish = meta_info.finish_reason
    if (finish.status_code or 0) >= 400:
        raise EngineError(f"the engine failed the request with {finish.status_code}: {finish.message}")
    if finish.type == "abort" and not ids:
        raise EngineBusyError("the request was aborted before its first token")
    if finish.type == "abort" and meta_info.prompt_tokens is None and bytes(response.prompt_token_ids) == b"null":
        raise EngineBusyError("the request was aborted while it was retracted, so its prompt cannot be verified")
    check_prompt(response.prompt_token_ids, meta_info.prompt_tokens, prompt_json, len(request.prompt))
    if [token for _, token, _ in meta_info.output_token_logprobs] != ids:
        raise EngineError("the response's logprobs are not those of its ids")
    # After NaN logits, SGLang writes a stop token that was never sampled, and reports a stop string of its own.
    if finish.type == "stop" and finish.matched not in (*request.sampling.stop, *ids[-1:]):
        raise EngineError(f"the engine stopped at {finish.matched!r}, which is neither its last id nor a stop string")
    top = None
    if request.sampling.top_logprobs:
        rows = [[(token, value) for value, token, _ in row] for row in meta_info.output_top_logprobs]
        top = select_top_logprobs(rows, request.sampling.top_logprobs)
    return GenerationOutput(
        ids=convert_token_ids(ids),
        logprobs=np.array([value for value, _, _ in meta_info.output_token_logprobs], np.float32),
        finish_reason=finish.type,
        # SGLang matches stop strings first, even in the text of a stop token.
        stopped_by_string=isinstance(finish.matched, str) and not set(ids[-1:]) & set(request.stop_ids),
        weight_versions=_parse_weight_versions(meta_info, len(ids), start_label),
        top=top,
        prompt_logprobs=_parse_prompt_logprobs(meta_info, request) if request.scored_token_count else None,
        cached_tokens=meta_info.cached_tokens,
    )


def _parse_weight_versions(
    meta_info: wire.GenerateMetaInfo, token_count: int, start_label: str | None
) -> tuple[WeightVersionSpan, ...]:
    """Return the labels of the output. `start_label` is the label that the server had before the request was sent."""
    if meta_info.weight_versions:
        return tuple(WeightVersionSpan(span.end, span.version or "") for span in meta_info.weight_versions)
    end_label = meta_info.weight_version
    if end_label is None or end_label != start_label:
        raise WeightMismatchError(
            f"its weight label changed from {start_label!r:.80} to {end_label!r:.80}, at an unknown token"
        )
    return (WeightVersionSpan(token_count, end_label),)


def _parse_prompt_logprobs(meta_info: wire.GenerateMetaInfo, request: GenerationRequest) -> FloatArray:
    rows = meta_info.input_token_logprobs[-request.scored_token_count :]
    sent_ids = request.prompt[-request.scored_token_count :].tolist()
    # SGLang reports the vocabulary's last token as 0 here.
    if any(token not in (sent_id, 0) for (_, token, _), sent_id in zip(rows, sent_ids, strict=False)):
        raise EngineError("the response's input logprobs are not those of the prompt")
    return np.array([value for value, _, _ in rows], np.float32)
