"""The client of a stock vLLM server. It sends and receives token ids through `/v1/completions`."""

import contextlib
import itertools
import math
import secrets
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from rollout_client.invariants import PLACEHOLDER_LOGPROB

from ...chat.tokenizer import Tokenizer
from ...errors import SetupError
from ...policy.engine_record import LOADING_LABEL, EngineIdentity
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
    KVCacheInfo,
    WeightMismatchError,
    WeightVersionSpan,
)
from ..server_checks import (
    PROBE_PROMPT,
    ModelList,
    UpdateSupport,
    check_prompt,
    convert_token_ids,
    fetch_model_names,
    has_same_tokenizer,
    make_tokenizer_mismatch_error,
    remove_whitespace,
    select_top_logprobs,
)
from . import wire

T = TypeVar("T")
_DEV_MODE_HINT = "start vLLM with VLLM_SERVER_DEV_MODE=1"
_LORA_HINT = (
    "start vLLM with --enable-lora, a sufficient --max-lora-rank, --api-server-count 1 and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
)
_INEXACT_REJECTION_METHODS = ("fly", "synthetic")
_UNAVAILABLE_ROUTE_STATUSES = (401, 403, 404, 405)
"""What vLLM answers for a route that no flag enabled, or a gateway for one that it does not forward."""


class VllmEngine:
    """The `Engine` for the vLLM server at `url`."""

    def __init__(self, url: str, tokenizer: Tokenizer, api_key: str | None) -> None:
        self._http = EngineHttpClient(url, api_key)
        self._tokenizer = tokenizer
        self.name = self._http.name
        self._base_model = ""
        self._has_dev_routes = True
        self._initial_weights = ""
        self._inflight_ids: dict[str, str] = {}
        """The policy name of each request in flight."""
        self._request_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())

    async def connect(self) -> EngineInfo:
        self._http.open()
        self._has_dev_routes = True
        try:
            models = await self._http.request_json("/v1/models", None, ModelList)
            await self._reject_router()
            base = next((model for model in models.data if model.parent is None), None)
            if base is None or base.max_model_len is None:
                raise SetupError(f"{self.name} is not a vLLM server: /v1/models gives no max_model_len")
            self._base_model = base.id
            self._initial_weights = base.root or base.id
            await self._resume_interrupted_load()
            await self._check_tokenizer()
            logprob_mode = await self._detect_logprob_mode()
            await self._reject_sampling_masks()
            config = await self._fetch_config() or wire.VllmConfig()
            self._check_speculation(config)
            caches = await self._fetch_cache_info() or config.get_cache_info()
            return EngineInfo(base.id, base.max_model_len, frozenset({logprob_mode}), caches)
        except EngineHttpError as error:
            raise make_setup_error(error, self.name, "vLLM") from None

    async def check_health(self) -> EngineHealth:
        if await self._http.probe("/health") != 200:
            return "down"
        pause_state = await self._call_dev_route("/is_paused", None, wire.PauseState)
        return "paused" if pause_state and pause_state.is_paused else "up"

    async def generate(self, request: GenerationRequest, policy: Policy, rank: int | None = None) -> GenerationOutput:
        request_id = next(self._request_ids)
        routing = {"model": policy.model or self._base_model, "cache_salt": policy.salt, "request_id": request_id}
        body, prompt_slice = encode_request_body("prompt", request.prompt, self._get_request_fields(request) | routing)
        headers = None if rank is None else {"X-data-parallel-rank": str(rank)}
        self._inflight_ids[request_id] = policy.name
        try:
            response = await self._http.request_json(
                "/v1/completions", body, wire.CompletionResponse, NO_TIMEOUT, headers
            )
        except EngineHttpError as error:
            # The engine has restarted, or the trainer has unloaded an adapter before announcing the next one.
            if error.status == 404 and policy.model:
                raise WeightMismatchError(str(error)) from None
            raise make_generation_error(error) from None
        finally:
            del self._inflight_ids[request_id]
        return _parse_completion(response, request, body[prompt_slice])

    async def abort_requests(self, policy_name: str) -> bool:
        # The Python front end appends the prompt's index to a request id, and the Rust one does not.
        request_ids = [request_id for request_id, name in self._inflight_ids.items() if name == policy_name]
        ids = [f"cmpl-{request_id}{suffix}" for request_id in request_ids for suffix in ("-0", "")]
        if not ids:  # An empty list would abort every client's requests.
            return True
        # An API process aborts only its own requests. Closing the connection lets a repeated call reach another one.
        headers = {"connection": "close"}
        return await self._call_dev_route("/abort_requests", {"request_ids": ids}, msgspec.Raw, headers) is not None

    async def fetch_identity(self) -> EngineIdentity:
        self._http.open()
        # If the engine restarts between these requests, the old start time makes the next check detect it.
        start_time = await self.fetch_process_start_time()
        adapters = await fetch_model_names(self._http)
        try:
            label = (await self._http.request_json("/weight_info", None, wire.WeightInfo, PROBE_TIMEOUT)).weight_version
        except EngineHttpError as error:
            if error.status not in _UNAVAILABLE_ROUTE_STATUSES:
                raise
            label = None
        return EngineIdentity(label, start_time, adapters)

    async def fetch_update_support(self) -> UpdateSupport:
        """Return which weight updates the server's flags allow, without changing its state."""
        identity = await self.fetch_identity()
        config = await self._fetch_config()
        has_adapter_route = await self._http.probe("/v1/load_lora_adapter") == 405  # It accepts only POST.
        has_lora = has_adapter_route and (config is None or config.lora_config is not None)
        has_label = identity.label is not None
        return UpdateSupport(
            checkpoint_problem=None if has_label else _DEV_MODE_HINT,
            adapter_problem=None if has_lora else _LORA_HINT,
            restart_detection_problem=None
            if has_label or identity.process_start_time is not None
            else f"{_DEV_MODE_HINT}, or with --api-server-count 1 and a reachable /metrics",
        )

    async def fetch_process_start_time(self) -> float | None:
        try:
            metrics = await self._http.request_bytes(f"/metrics?name[]={wire.START_TIME_METRIC}", None, PROBE_TIMEOUT)
        except EngineHttpError as error:
            if error.status not in _UNAVAILABLE_ROUTE_STATUSES:
                raise
            return None
        return wire.parse_process_start_time(metrics)

    async def set_weight_label(self, label: str) -> None:
        await self._send_update("/update_weight_version", {"new_version": label}, _DEV_MODE_HINT)

    async def load_weights(self, directory: Path | None) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(directory or self._initial_weights)}}
        # The pause protects other clients' requests, and clears the prefix cache, which the reload does not.
        await self._send_update("/pause?mode=keep", b"", _DEV_MODE_HINT)
        try:
            await self._send_update("/collective_rpc", reload, _DEV_MODE_HINT)
        except BaseException:
            with contextlib.suppress(EngineError):
                await self._http.request_bytes("/resume", b"", PROBE_TIMEOUT)
            raise
        await self._http.request_bytes("/resume", b"")

    async def load_adapter(self, name: str, directory: Path) -> None:
        try:
            await self._send_update(
                "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(directory)}, _LORA_HINT
            )
        except EngineHttpError as error:
            raise EngineRejectedError(f"{error}; {_LORA_HINT}") from None

    async def unload_adapter(self, name: str) -> None:
        await self._send_update("/v1/unload_lora_adapter", {"lora_name": name}, _LORA_HINT)

    async def disconnect(self) -> None:
        await self._http.close()

    async def _send_update(self, path: str, body: object, hint: str) -> None:
        """POST to a route that a flag enables. If the route is missing, raise EngineRejectedError with `hint`."""
        try:
            await self._http.request_bytes(path, body, LOAD_TIMEOUT)
        except EngineHttpError as error:
            if error.status != 404:
                raise
            raise EngineRejectedError(f"{path.partition('?')[0]} gave {error}; {hint}") from None

    async def _fetch_config(self) -> wire.VllmConfig | None:
        """Return the configuration, or None if the server does not reveal it. That needs dev mode."""
        try:
            # The first call is slow, since vLLM also collects its system's package versions.
            response = await self._http.request_bytes("/server_info?config_format=json", None)
            return msgspec.json.decode(response, type=wire.VllmServerInfo).vllm_config
        except (EngineHttpError, msgspec.DecodeError):
            return None

    async def _resume_interrupted_load(self) -> None:
        """Resume a server that a killed service left paused in `load_weights`, since it would not answer a probe."""
        info = await self._call_dev_route("/weight_info", None, wire.WeightInfo)
        if info and info.weight_version == LOADING_LABEL:
            await self._http.request_bytes("/resume", b"", LOAD_TIMEOUT)

    async def _reject_router(self) -> None:
        try:
            response = await self._http.request_bytes("/list_workers", None, PROBE_TIMEOUT)
            workers = msgspec.json.decode(response, type=wire.RouterWorkers)
        except (EngineHttpError, msgspec.DecodeError):
            return
        raise SetupError(
            f"{self.name} is a vllm-router, which reports the capacity and the weights of only one worker. Give each "
            f"of its {len(workers.urls)} workers as an engine; the router lists them at /list_workers"
        )

    async def _reject_sampling_masks(self) -> None:
        """Raise SetupError if the server fails greedy requests only, as it does with `--return-sampling-mask`."""
        try:
            await self._send_probe(max_tokens=1, logprobs=1, temperature=0)
        except EngineHttpError as error:
            if error.status not in (400, 500):
                raise
            await self._detect_logprob_mode()  # This raises EngineError if the server fails other requests too.
            raise SetupError(
                f"{self.name} rejects requests with temperature 0 or without top_k ({error}); "
                "start it without --return-sampling-mask"
            ) from None

    def _check_speculation(self, config: wire.VllmConfig) -> None:
        method = config.speculative_config.rejection_sample_method if config.speculative_config else None
        if method in _INEXACT_REJECTION_METHODS:
            raise SetupError(
                f"{self.name} has rejection_sample_method {method!r}, so its tokens are not samples of the "
                "distribution that its logprobs describe; set it to 'standard' or 'block' in --speculative-config"
            )

    async def _call_dev_route(
        self, path: str, body: object, response_type: type[T], headers: dict[str, str] | None = None
    ) -> T | None:
        """Call a route that needs `VLLM_SERVER_DEV_MODE=1`. Return None if it fails or does not exist."""
        if not self._has_dev_routes:
            return None
        try:
            return await self._http.request_json(path, body, response_type, PROBE_TIMEOUT, headers)
        except EngineError as error:
            self._has_dev_routes = not (isinstance(error, EngineHttpError) and error.status == 404)
            return None

    async def _fetch_cache_info(self) -> tuple[KVCacheInfo, ...]:
        try:
            metrics = await self._http.request_bytes("/metrics", None)
        except EngineHttpError:
            return ()
        return wire.parse_cache_info(metrics.decode(errors="replace"))

    def _get_request_fields(self, request: GenerationRequest) -> dict[str, Any]:
        # Every field is sent, since vLLM fills missing ones from the model's generation config.
        sampling = request.sampling
        return {
            "model": self._base_model,
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "seed": request.seed,
            "stop": sampling.stop,
            "stop_token_ids": request.stop_ids,
            "skip_special_tokens": False,
            "watermarking": False,
            "logprobs": sampling.top_logprobs,
            "prompt_logprobs": 0 if request.scored_token_count else None,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
            "return_weight_versions": True,
        }

    async def _check_tokenizer(self) -> None:
        try:
            is_same = await has_same_tokenizer(self._http, self._base_model, self._tokenizer, self._detokenize)
        except EngineHttpError as error:
            if error.status != 404:
                raise
            # Some gateways forward only `/v1`. Compare the engine's text for sampled tokens with the local one instead.
            choice = await self._send_probe(max_tokens=32)
            local_text = self._tokenizer.decode(choice.token_ids)
            is_same = remove_whitespace(local_text).startswith(remove_whitespace(choice.text))
        if not is_same:
            raise make_tokenizer_mismatch_error(self.name, self._base_model)

    async def _detokenize(self, ids: list[int]) -> str:
        body = {"model": self._base_model, "tokens": ids}
        return (await self._http.request_json("/detokenize", body, wire.VllmDetokenizeResponse)).prompt

    async def _detect_logprob_mode(self) -> str:
        """Return `processed` or `raw`, which only a server in dev mode reports.

        With `top_k` 1, processed logprobs mask all candidates but one.
        """
        top_logprobs = (await self._send_probe(max_tokens=1, top_k=1, logprobs=5)).logprobs.top_logprobs
        values = list(top_logprobs[0].values()) if top_logprobs else []
        probability_mass = sum(math.exp(min(value, 1)) for value in values)
        is_masked = any(value <= PLACEHOLDER_LOGPROB for value in values)
        if not (0.99 if is_masked else 1e-6) < probability_mass < 1.01:
            raise SetupError(f"{self.name} reports logits; start it with --logprobs-mode processed_logprobs")
        return "processed" if is_masked else "raw"

    async def _send_probe(self, max_tokens: int, **overrides: int) -> wire.ProbeChoice:
        prompt = self._tokenizer.encode_text(PROBE_PROMPT)
        fields = self._get_request_fields(GenerationRequest(prompt, max_tokens, Sampling(), 0, ()))
        body, _ = encode_request_body("prompt", prompt, fields | overrides)
        (choice,) = (await self._http.request_json("/v1/completions", body, wire.ProbeResponse)).choices
        if not choice.token_ids:
            raise EngineBusyError("it aborted a probe request")
        return choice


def _parse_completion(
    response: wire.CompletionResponse, request: GenerationRequest, prompt_json: bytes
) -> GenerationOutput:
    (choice,) = response.choices
    usage = response.usage
    check_prompt(choice.prompt_token_ids, usage.prompt_tokens if usage else None, prompt_json, len(request.prompt))
    top = None
    if request.sampling.top_logprobs and choice.logprobs:
        top = select_top_logprobs(wire.parse_top_logprobs(choice.logprobs), request.sampling.top_logprobs)
    prompt_logprobs = None
    if request.scored_token_count:
        prompt_logprobs = wire.parse_prompt_logprobs(choice, request.prompt[-request.scored_token_count :])
    return GenerationOutput(
        ids=convert_token_ids(choice.token_ids),
        logprobs=np.array(choice.logprobs.token_logprobs if choice.logprobs else [], np.float32),
        finish_reason=choice.finish_reason,
        stopped_by_string=isinstance(choice.stop_reason, str),
        weight_versions=tuple(WeightVersionSpan(span.end, span.version or "") for span in choice.weight_versions or ()),
        top=top,
        prompt_logprobs=prompt_logprobs,
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage and usage.prompt_tokens_details else None,
    )
