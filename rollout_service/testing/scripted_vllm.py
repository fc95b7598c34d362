"""A server that implements vLLM's wire format and returns the completions of a script."""

import asyncio
import inspect
import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson
from aiohttp import web

from rollout_client.invariants import PLACEHOLDER_LOGPROB, compute_prompt_digest
from rollout_client.types import FloatArray

from ..chat import ChatModel
from .faults import FAULT_STATUS_CODES, NAN_MARKER, RESPONSE_MUTATORS, Fault
from .scripted_weights import ScriptedWeights

_DEFAULT_MAX_TOKENS = 16

ScriptOutput = str | Sequence[int]
"""Text, to which the end-of-turn token is appended, or exact token ids, which are used unchanged."""


@dataclass
class ScriptedTurn:
    """The input of a script: the prompt's token `ids`, the `request` body and the server's `model`."""

    ids: list[int]
    request: dict[str, Any]
    model: ChatModel

    @cached_property
    def text(self) -> str:
        """The decoded prompt."""
        return self.model.tokenizer.decode(self.ids)


def tool_call(name: str, /, **arguments: object) -> str:
    """Return a call of the tool `name` with `arguments`, in the format of Qwen and SmolLM2."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def logprobs_of(ids: Sequence[int] | Any) -> FloatArray:
    """Return the logprob that the server reports for each token in `ids`. Each depends on all preceding tokens."""
    weights = np.arange(1, len(ids) + 1, dtype=np.uint64) ** 2 * np.uint64(2654435761) + np.uint64(1)
    prefix_hashes = np.cumsum((np.asarray(ids, np.uint64) + np.uint64(1)) * weights)
    return np.asarray((prefix_hashes % 99991 + 1) / -30011, np.float32)


class ScriptedVllm:
    """A fake vLLM server on loopback. `async with ScriptedVllm(model, script) as server:` listens on `server.url`.

    It applies `max_tokens`, the context length, stop strings and stop token ids. After an abort, it continues with
    the remainder of the same scripted turn.

    Args:
        model: Provides the tokenizer and the end-of-turn token.
        script: Returns the completion for a `ScriptedTurn`. It may be async.
        context_length: The reported and enforced `max_model_len`.
        logprobs_mode: The value of vLLM's `--logprobs-mode` to emulate.
        cache_tokens: The KV cache size that `/metrics` reports for each rank. With None, it reports none.
        ranks: The number of data-parallel ranks that `/metrics` reports.
        dev_mode: Whether to serve the routes that abort, pause, and load weights and adapters.
        port: The port to listen on. 0 selects a free port.
        keep_requests: The maximum number of request bodies retained in `requests`.
    """

    def __init__(
        self,
        model: ChatModel,
        script: Callable[[ScriptedTurn], ScriptOutput | Awaitable[ScriptOutput]] = lambda _: "Done.",
        *,
        context_length: int = 4096,
        logprobs_mode: str = "raw_logprobs",
        cache_tokens: int | None = 10**9,
        ranks: int = 1,
        dev_mode: bool = False,
        port: int = 0,
        keep_requests: int = 10_000,
    ) -> None:
        self.model = model
        self.script = script
        self.context_length = context_length
        self.logprobs_mode = logprobs_mode
        self.cache_tokens = cache_tokens
        self.ranks = ranks
        self.dev_mode = dev_mode
        self.port = port
        self.adapters: list[str] = []
        """The names of adapters that a trainer has loaded."""
        self.weights = ScriptedWeights()
        self.paused = False
        """The value that `/is_paused` returns in dev mode."""
        self.labels: Callable[[int], list[tuple[int, str]]] = lambda count: [(count, self.weights.label)]
        """Maps a completion's token count to the end offset and weight version of each of its spans."""
        self._abort_events: dict[str, asyncio.Event] = {}
        self.faults: deque[Fault | None] = deque()
        """Each completion request consumes the first entry. None injects no fault."""
        self.requests: deque[dict[str, Any]] = deque(maxlen=keep_requests)
        self.in_flight = 0
        self._remaining_ids_by_prompt: dict[tuple[int, int], list[int]] = {}
        self._runner: web.AppRunner | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def fail(self, *faults: Fault | None) -> None:
        """Inject `faults` into the next completion requests, one per request. None skips a request."""
        self.faults.extend(faults)

    async def start(self) -> None:
        """Start listening. After `stop`, the server reuses the same port."""
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/health", self._handle_health)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_get("/metrics", self._handle_metrics)
        if self.dev_mode:
            app.router.add_get("/is_paused", self._handle_is_paused)
            app.router.add_post("/abort_requests", self._handle_abort)
            app.router.add_post("/{action:pause|resume}", self._handle_pause)
            self.weights.add_routes(app.router)
        app.router.add_post("/tokenize", self._handle_tokenize)
        app.router.add_post("/detokenize", self._handle_detokenize)
        app.router.add_post("/v1/completions", self._handle_completion)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self) -> None:
        """Stop listening and close all connections, which simulates a crash. The weights are reset."""
        runner = self._runner
        if runner:
            self._runner = None
            await runner.cleanup()
            self.weights.reset()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _handle_health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _handle_models(self, _: web.Request) -> web.Response:
        model_card = {"id": "scripted", "object": "model", "parent": None, "max_model_len": self.context_length}
        adapters = [
            model_card | {"id": name, "parent": "scripted", "max_model_len": None} for name in self._get_adapter_names()
        ]
        return web.json_response({"object": "list", "data": [model_card, *adapters]})

    async def _handle_metrics(self, _: web.Request) -> web.Response:
        line = 'vllm:cache_config_info{{block_size="16",engine="{}",kv_cache_size_tokens="{}"}} 1.0\n'
        caches = [line.format(rank, self.cache_tokens) for rank in range(self.ranks) if self.cache_tokens is not None]
        return web.Response(text=f"process_start_time_seconds {self.weights.process_start_time}\n{''.join(caches)}")

    async def _handle_pause(self, request: web.Request) -> web.Response:
        self.paused = request.match_info["action"] == "pause"
        return web.json_response({"status": "paused" if self.paused else "resumed"})

    def _get_adapter_names(self) -> list[str]:
        return [*self.adapters, *self.weights.adapters]

    async def _handle_is_paused(self, _: web.Request) -> web.Response:
        return web.json_response({"is_paused": self.paused})

    async def _handle_abort(self, request: web.Request) -> web.Response:
        for request_id in self._abort_events.keys() & (await request.json())["request_ids"]:
            self._abort_events[request_id].set()
        return web.json_response({"status": "aborted"})

    async def _handle_tokenize(self, request: web.Request) -> web.Response:
        tokens = self._encode_text((await request.json())["prompt"])
        return web.json_response({"count": len(tokens), "max_model_len": self.context_length, "tokens": tokens})

    async def _handle_detokenize(self, request: web.Request) -> web.Response:
        return web.json_response({"prompt": self.model.tokenizer.decode((await request.json())["tokens"])})

    async def _handle_completion(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        error_response = self._validate_request(body)
        if error_response is not None:
            return error_response
        if _is_probe(body):
            return web.json_response(self._build_response_body(body, self._encode_text("Yes")[:1], "length", None))
        self.requests.append(body | {"rank": request.headers.get("X-data-parallel-rank")})
        fault = self.faults.popleft() if self.faults else None
        self.in_flight += 1
        try:
            return await self._generate_response(request, body, fault)
        finally:
            self.in_flight -= 1

    async def _generate_response(
        self, request: web.Request, body: dict[str, Any], fault: Fault | None
    ) -> web.StreamResponse:
        """Run the script for the request `body` and inject `fault` into the response."""
        if fault in FAULT_STATUS_CODES:
            return _make_error_response(FAULT_STATUS_CODES[fault], f"scripted fault: {fault}")
        if fault is Fault.UNTIL_ABORTED:
            await self._wait_for_abort(f"cmpl-{body.get('request_id')}-0")
            fault = Fault.ABORT
        if fault is Fault.HANG:
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(b" ")
                await asyncio.sleep(1)
        is_scoring_request = body.get("prompt_logprobs") is not None
        scripted_ids = [self.model.end_of_turn_id] if is_scoring_request else await self._run_script(body)
        ids, finish_reason, stop_reason = self._apply_stop_conditions(scripted_ids, body)
        if fault in (Fault.ABORT, Fault.ABORT_EMPTY):
            ids = ids[: len(ids) // 2] if fault is Fault.ABORT else []
            finish_reason = "abort"
            stop_reason = None
            self._remaining_ids_by_prompt[_make_prompt_key(body["prompt"] + ids)] = scripted_ids[len(ids) :]
        response_body = self._build_response_body(body, ids, finish_reason, stop_reason)
        if fault in RESPONSE_MUTATORS:
            RESPONSE_MUTATORS[fault](response_body)
        content = orjson.dumps(response_body)
        if fault is Fault.DISCONNECT and request.transport:
            request.transport.abort()
        elif fault is Fault.CUT_BODY:
            content = content[: len(content) // 2]
        elif fault is Fault.NAN_LOGPROB:
            content = content.replace(orjson.dumps(NAN_MARKER), b"NaN")
        return web.Response(body=content, content_type="application/json")

    async def _wait_for_abort(self, request_id: str) -> None:
        self._abort_events[request_id] = asyncio.Event()
        try:
            await self._abort_events[request_id].wait()
        finally:
            del self._abort_events[request_id]

    def _validate_request(self, body: dict[str, Any]) -> web.Response | None:
        """Return the error response with which vLLM rejects `body`, or None if it is valid."""
        prompt = body["prompt"]
        max_tokens = body.get("max_tokens", _DEFAULT_MAX_TOKENS)
        if body.get("model") not in ("scripted", *self._get_adapter_names()):
            return _make_error_response(404, f"The model `{body.get('model')}` does not exist.")
        if not 0 < len(prompt) < self.context_length or not 0 < max_tokens <= self.context_length:
            return _make_error_response(
                400,
                f"The prompt length {len(prompt)} or max_tokens={max_tokens} is out of range "
                f"for a context of {self.context_length} tokens.",
            )
        if min(prompt) < 0 or max(prompt) >= self.model.tokenizer.vocab_size:
            return _make_error_response(400, "A token id is out of vocabulary.")
        return None

    async def _run_script(self, body: dict[str, Any]) -> list[int]:
        """Return the token ids that follow the prompt: the remainder of an aborted turn, or the script's output."""
        if self._remaining_ids_by_prompt:
            remaining_ids = self._remaining_ids_by_prompt.get(_make_prompt_key(body["prompt"]))
            if remaining_ids:
                return remaining_ids
        output = self.script(ScriptedTurn(body["prompt"], body, self.model))
        output = await output if inspect.isawaitable(output) else output
        return [*self._encode_text(output), self.model.end_of_turn_id] if isinstance(output, str) else list(output)

    def _apply_stop_conditions(self, ids: list[int], body: dict[str, Any]) -> tuple[list[int], str, int | str | None]:
        """Truncate `ids` at the first stop condition in `body`. Return the ids, `finish_reason` and `stop_reason`."""
        max_tokens = min(body.get("max_tokens", _DEFAULT_MAX_TOKENS), self.context_length - len(body["prompt"]))
        stop_ids = {self.model.end_of_turn_id, *body.get("stop_token_ids", [])}
        stop_strings = body.get("stop", [])
        for count, token in enumerate(ids[:max_tokens], 1):
            if token in stop_ids:
                return ids[:count], "stop", None if token == self.model.end_of_turn_id else token
            if stop_strings:
                stop_string = _find_stop_string(stop_strings, self.model.tokenizer.decode(ids[:count]))
                if stop_string:
                    return ids[:count], "stop", stop_string
        return ids[:max_tokens], "length", None

    def _build_response_body(
        self, body: dict[str, Any], ids: list[int], finish_reason: str, stop_reason: object
    ) -> dict[str, Any]:
        """Return the completion response for the request `body` and the output tokens `ids`."""
        prompt = body["prompt"]
        logprobs = self._build_logprobs(body, ids)
        choice = {
            "index": 0,
            "text": self.model.tokenizer.decode(ids),
            "logprobs": None if body.get("logprobs") is None else logprobs,
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
            "token_ids": ids if body.get("return_token_ids") else None,
            "prompt_token_ids": list(prompt) if body.get("return_token_ids") else None,
        }
        if body.get("prompt_logprobs") is not None:
            scored_tokens = zip(prompt[1:], logprobs_of(prompt)[1:].tolist(), strict=True)
            choice["prompt_logprobs"] = [None, *({str(token): {"logprob": value}} for token, value in scored_tokens)]
        if body.get("return_weight_versions"):
            spans = self.labels(len(ids))
            starts = [0, *(end for end, _ in spans)]
            choice["weight_versions"] = [
                {"version": version, "start": start, "end": end}
                for start, (end, version) in zip(starts, spans, strict=False)
            ]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt) + len(ids)}
        return {"id": "cmpl-0", "object": "text_completion", "model": "scripted", "choices": [choice], "usage": usage}

    def _build_logprobs(self, body: dict[str, Any], ids: list[int]) -> dict[str, Any]:
        """Return the `logprobs` object for the output tokens `ids`, according to `logprobs_mode`."""
        prompt = body["prompt"]
        token_names = [f"token_id:{token}" for token in ids]
        token_logprobs = logprobs_of(prompt + ids)[len(prompt) :].tolist()
        offsets = range(1 if _is_probe(body) else body.get("logprobs") or 1)
        top_logprobs = [
            {f"token_id:{token + offset}": logprob - offset for offset in offsets}
            for token, logprob in zip(ids, token_logprobs, strict=True)
        ]
        if _is_probe(body) and body.get("top_k") == 1 and self.logprobs_mode == "processed_logprobs":
            token_logprobs = [0.0]
            top_logprobs = [{token_names[0]: 0.0, "token_id:0": PLACEHOLDER_LOGPROB}]
        elif self.logprobs_mode.endswith("logits"):
            token_logprobs = [20.0] * len(ids)
            top_logprobs = [{name: 20.0} for name in token_names]
        return {
            "text_offset": list(range(len(ids))),
            "token_logprobs": token_logprobs,
            "tokens": token_names,
            "top_logprobs": top_logprobs,
        }

    def _encode_text(self, text: str) -> list[int]:
        return list(self.model.tokenizer.reference.encode(text, add_special_tokens=False).ids)


def _make_error_response(status: int, message: str) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "Error", "param": None, "code": status}}, status=status
    )


def _is_probe(body: dict[str, Any]) -> bool:
    """Return whether `body` is the service's probe of the logprob mode, which bypasses the script."""
    return bool(body.get("logprobs")) and "request_id" not in body


def _make_prompt_key(ids: list[int]) -> tuple[int, int]:
    return len(ids), compute_prompt_digest(np.array(ids, np.int32))


def _find_stop_string(stop_strings: Iterable[str], text: str) -> str | None:
    return next((stop_string for stop_string in stop_strings if stop_string in text), None)
