"""A scripted server with the routes, limits and response formats of SGLang 0.5.15, 0.5.20 or 1.0.1."""

import asyncio
import collections
from pathlib import Path

from aiohttp import web

from rollout_service.testing import ScriptedTurn, logprobs_of
from tests.support.models import decode_ids, encode_text, load_qwen_template

OLDEST_VERSION = "0.5.15.post1"
LATEST_VERSION = "1.0.1"
VERSIONS = (OLDEST_VERSION, "0.5.20", LATEST_VERSION)
INITIAL_PATH = "/models/initial"
_LATEST_SERVER_INFO = {"frontend": "python", "attn_dp_size": 1, "enable_watermark": False}


def make_error_response(status, message):
    """Return an error response in SGLang's format."""
    return web.json_response({"error": {"message": message}}, status=status)


class FakeSglang:
    """A fake SGLang server on loopback. `key` is its API key, and `info` overrides fields of `/server_info`."""

    def __init__(self, script=lambda _: "Done.", *, model=None, original_logprobs=False, key=None, **info):
        self.script = script
        self.model = model or load_qwen_template()
        self.original_logprobs = original_logprobs
        self.key = key
        self.version = info.get("version", LATEST_VERSION)
        self.info = {
            "version": self.version,
            "served_model_name": "fake",
            "model_path": INITIAL_PATH,
            "tokenizer_path": INITIAL_PATH,
            "max_req_len": 4096,
            "max_req_input_len": 4090,
            "max_total_num_tokens": 100_000,
            "page_size": 1,
            "dp_size": 1,
            "disaggregation_mode": "null",
            **(_LATEST_SERVER_INFO if self.version == LATEST_VERSION else {}),
            **info,
        }
        self.requests = []
        self.aborts = []
        self.fails_loads = False
        """If True, a checkpoint load fails after it has replaced some of the weights."""
        self.verifies_greedily = False
        """If True, speculative decoding ignores the temperature."""
        self.restart()
        self.response_mutators = collections.deque()
        """Each request consumes the first entry, which mutates the response body or returns a replacement."""
        self.abort_events = {}
        self.paused = False
        self.block_until_abort = False
        """If True, each generation waits until it is aborted and then returns three tokens."""

    def restart(self):
        """Become a new process with the initial weights. Connections stay open, as they do behind a proxy."""
        self.model_path = INITIAL_PATH
        self.served_model_name = "fake"
        self.label = "default"
        self.adapters = {}
        """The directory of each loaded adapter, by name."""

    def get_weights_name(self, request_body):
        """Return the directory name of the adapter or the checkpoint that samples `request_body`."""
        return Path(self.adapters.get(request_body["lora_path"], self.model_path)).name

    async def __aenter__(self):
        app = web.Application(middlewares=[self._intercept_request])
        if self.version != OLDEST_VERSION:
            app.router.add_get("/ready", self._handle_ready)
        app.router.add_get("/server_info", self._handle_server_info)
        app.router.add_get("/model_info", self._handle_model_info)
        app.router.add_post("/update_weight_version", self._handle_update_weight_version)
        app.router.add_post("/update_weights_from_disk", self._handle_update_weights)
        app.router.add_post("/load_lora_adapter", self._handle_load_adapter)
        app.router.add_post("/unload_lora_adapter", self._handle_unload_adapter)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_post("/tokenize", self._handle_tokenize)
        app.router.add_post("/detokenize", self._handle_detokenize)
        app.router.add_post("/generate", self._handle_generate)
        app.router.add_post("/abort_request", self._handle_abort_request)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"sglang+http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @web.middleware
    async def _intercept_request(self, request, handler):
        if self.key and request.path != "/ready" and request.headers.get("authorization") != f"Bearer {self.key}":
            return make_error_response(401, "Unauthorized")
        return await handler(request)

    async def _handle_ready(self, _):
        return web.Response(status=503 if self.paused else 200)

    async def _handle_server_info(self, _):
        return web.json_response(
            self.info | ({"model_path": self.model_path} if self.version == OLDEST_VERSION else {})
        )

    async def _handle_model_info(self, _):
        return web.json_response({"weight_version": self.label})

    async def _handle_update_weight_version(self, request):
        body = await request.json()
        if body.get("abort_all_requests", True):
            for aborted in self.abort_events.values():
                aborted.set()
        self.label = body["new_version"]
        return web.json_response({"success": True, "new_version": self.label})

    async def _handle_update_weights(self, request):
        path = (await request.json())["model_path"]
        if self.fails_loads:
            self.model_path = "partly-loaded"
            return web.json_response({"success": False, "message": "Failed to update weights"}, status=400)
        self.model_path = path
        self.served_model_name = path
        return web.json_response({"success": True, "message": "Succeeded to update model weights."})

    async def _handle_load_adapter(self, request):
        body = await request.json()
        if not self.info.get("enable_lora"):
            return web.json_response({"success": False, "error_message": "LoRA is not enabled."}, status=400)
        self.adapters[body["lora_name"]] = body["lora_path"]
        return web.json_response({"success": True})

    async def _handle_unload_adapter(self, request):
        is_loaded = self.adapters.pop((await request.json())["lora_name"], None) is not None
        return web.json_response({"success": is_loaded}, status=200 if is_loaded else 400)

    async def _handle_models(self, _):
        adapter_cards = [{"id": name, "parent": self.served_model_name} for name in self.adapters]
        return web.json_response({"data": [{"id": self.served_model_name, "parent": None}, *adapter_cards]})

    async def _handle_tokenize(self, request):
        return web.json_response({"tokens": encode_text((await request.json())["prompt"], self.model)})

    async def _handle_detokenize(self, request):
        body = await request.json()
        if max(body["tokens"]) >= self.model.tokenizer.vocab_size:
            return make_error_response(400, "out of vocabulary")
        text = self.model.tokenizer.reference.decode(body["tokens"], body.get("skip_special_tokens", True))
        return web.json_response({"text": text})

    async def _handle_abort_request(self, request):
        body = await request.json()
        self.aborts.append(body)
        for request_id, aborted in self.abort_events.items():
            if request_id.startswith(body["rid"]):
                aborted.set()
        return web.Response()

    async def _handle_generate(self, request):
        body = await request.json()
        prompt = body["input_ids"]
        params = body["sampling_params"]
        info = self.info
        if len(prompt) > info["max_req_input_len"] or len(prompt) + params["max_new_tokens"] > info["max_req_len"]:
            return make_error_response(400, "the request exceeds the context length")
        if params["top_k"] == 0:
            return make_error_response(400, "top_k is -1 or at least 1")
        if "watermark" in params and self.version != LATEST_VERSION:
            raise web.HTTPInternalServerError(text="Unexpected keyword argument 'watermark'")
        if self.version == OLDEST_VERSION:
            body.pop("cache_salt", None)  # Unknown top-level fields are ignored.
        if "rid" not in body and body.get("top_logprobs_num"):
            return web.json_response(self._build_probe_response_body(body))
        self.requests.append(body)
        if body["lora_path"] not in (None, *self.adapters):
            return make_error_response(400, f"Got LoRA adapter that has never been loaded: {body['lora_path']}")
        ids, finish_reason = self._run_script(body)
        if self.block_until_abort:
            aborted = asyncio.Event()
            self.abort_events[body["rid"]] = aborted
            await aborted.wait()
            ids = ids[:3]
            finish_reason = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        response_body = self._build_response_body(body, ids, finish_reason)
        replacement = self.response_mutators.popleft()(response_body) if self.response_mutators else None
        return replacement if isinstance(replacement, web.Response) else web.json_response(response_body)

    def _build_probe_response_body(self, body):
        """Return the response to a probe of the service, which bypasses the script."""
        params = body["sampling_params"]
        token_count = params["max_new_tokens"]
        scale = self.original_logprobs or params["temperature"]
        candidates = [(-1 - rank / scale, rank, None) for rank in range(20)]
        sampled = candidates[0 if self.verifies_greedily else 7]
        response_body = self._build_response_body(body, [sampled[1]] * token_count, {"type": "length"})
        response_body["meta_info"]["output_token_logprobs"] = [sampled] * token_count
        response_body["meta_info"]["output_top_logprobs"] = [candidates[: body["top_logprobs_num"]]] * token_count
        return response_body

    def _run_script(self, body):
        """Return the script's token ids, truncated at the first stop condition, and the finish reason."""
        prompt = body["input_ids"]
        params = body["sampling_params"]
        page_size = self.info["page_size"]
        padded_prompt_length = (len(prompt) + page_size - 1) // page_size * page_size
        free_token_count = self.info["max_total_num_tokens"] - padded_prompt_length - page_size - 1
        max_tokens = max(0, min(params["max_new_tokens"], free_token_count))
        text = self.script(ScriptedTurn(prompt, body, self.model))
        ids = [*encode_text(text, self.model), self.model.end_of_turn_id][:max_tokens]
        for count, token in enumerate(ids, 1):
            matches = [stop for stop in params["stop"] if stop in decode_ids(ids[:count], self.model)]
            if token in params["stop_token_ids"]:
                matches.append(token)
            if matches:
                return ids[:count], {"type": "stop", "matched": matches[0]}
        return ids, {"type": "length", "length": max_tokens, "ignored_stop": None}

    def _build_response_body(self, body, ids, finish_reason):
        """Return the `/generate` response for the request `body` and the output tokens `ids`."""
        prompt = body["input_ids"]
        token_logprobs = list(zip(logprobs_of(prompt + ids)[len(prompt) :].tolist(), ids, strict=True))
        ranks = range(body.get("top_logprobs_num", 0))
        meta_info = {
            "id": body.get("rid"),
            "finish_reason": finish_reason,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(ids),
            "weight_version": self.label,
            "output_token_logprobs": [[logprob, token, None] for logprob, token in token_logprobs],
            "output_top_logprobs": [
                [[logprob - rank, token + rank, None] for rank in ranks] for logprob, token in token_logprobs
            ],
        }
        if self.version != OLDEST_VERSION:
            meta_info["weight_versions"] = [{"version": self.label, "start": 0, "end": len(ids)}]
        start = body.get("logprob_start_len", -1)
        if start >= 0:
            prompt_logprobs = [None, *logprobs_of(prompt)[start + 1 :].tolist()]
            meta_info["input_token_logprobs"] = [
                [logprob, token, None] for logprob, token in zip(prompt_logprobs, prompt[start:], strict=True)
            ]
        echo = {"prompt_token_ids": list(prompt)} if body.get("return_prompt_token_ids") else {}
        return {"text": decode_ids(ids, self.model), "output_ids": ids, "meta_info": meta_info} | echo
