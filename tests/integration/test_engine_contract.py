"""The vLLM behaviour that the service depends on. Both the scripted server and real vLLM must pass."""

import asyncio
import dataclasses

import httpx
import numpy as np
import pytest

from rollout_service.chat.template import TemplateContext, make_user_message
from rollout_service.engines.protocol import EngineRejectedError, GenerationRequest
from rollout_service.engines.vllm.client import VllmEngine
from rollout_service.errors import SetupError
from rollout_service.policy.state import Policy
from rollout_service.task import Sampling
from rollout_service.testing import ScriptedVllm
from tests.support.models import decode_ids, encode_text, load_qwen_template, load_smollm

ANSWER = "The capital of France is Paris."


@pytest.fixture(params=["scripted", pytest.param("real", marks=[pytest.mark.real_engine, pytest.mark.timeout(900)])])
def real_vllm_url(request):
    return request.getfixturevalue("vllm_url") if request.param == "real" else None


@pytest.fixture
async def server_url(real_vllm_url):
    async with ScriptedVllm(load_smollm(), lambda turn: "\n" * 50 if len(turn.ids) > 1000 else ANSWER) as server:
        yield real_vllm_url or server.url


@pytest.fixture
async def engine(server_url):
    engine = VllmEngine(server_url, load_smollm().tokenizer, None)
    engine.info = await engine.connect()
    yield engine
    await engine.disconnect()


def make_request(max_tokens=24, stop_ids=(2,), **sampling):
    text = load_smollm().template.render([make_user_message("What is the capital of France?")], TemplateContext())
    prompt = np.array(encode_text(text, load_smollm()), np.int32)
    return GenerationRequest(prompt, max_tokens, Sampling(**{"temperature": 0.0} | sampling), 1, stop_ids)


@pytest.mark.parametrize(
    ("options", "text", "finish_reason", "stopped_by_string"),
    [
        ({}, ANSWER + "<|im_end|>", "stop", False),
        ({"max_tokens": 8}, ANSWER + "<|im_end|>", "stop", False),
        ({"max_tokens": 3}, "The capital of", "length", False),
        ({"stop": ["Fra"]}, "The capital of France", "stop", True),
        ({"stop_ids": (2, 4649)}, "The capital of France", "stop", False),
    ],
    ids=str,
)
async def test_output_includes_the_stopping_token_and_its_logprob(
    engine, options, text, finish_reason, stopped_by_string
):
    output = await engine.generate(make_request(**options), Policy())
    assert (decode_ids(output.ids, load_smollm()), output.finish_reason) == (text, finish_reason)
    assert (output.stopped_by_string, len(output.logprobs)) == (stopped_by_string, len(output.ids))
    assert (output.logprobs <= 0).all()


async def test_default_server_is_healthy(engine):
    assert await engine.check_health() == "up"


async def test_default_server_reports_a_kv_cache_that_fits_its_context(engine):
    ((block_count, block_tokens, rank),) = engine.info.caches
    assert block_count * block_tokens >= engine.info.context_length >= 2048
    assert rank is None


async def test_default_server_reports_raw_logprobs(engine):
    assert engine.info.logprob_modes == {"raw"}


async def test_same_seed_produces_the_same_ids(engine):
    first, second = [await engine.generate(make_request(8, temperature=1.0), Policy()) for _ in range(2)]
    assert first.ids.tolist() == second.ids.tolist()


async def test_invalid_prompt_is_rejected_with_400(engine):
    for prompt in ([198] * engine.info.context_length, [1, 999_999], []):
        with pytest.raises(EngineRejectedError, match="400"):
            await engine.generate(dataclasses.replace(make_request(), prompt=np.array(prompt, np.int32)), Policy())


async def test_mismatched_tokenizer_is_rejected(server_url):
    engine = VllmEngine(server_url, load_qwen_template().tokenizer, None)
    with pytest.raises(SetupError, match="tokenizer"):
        await engine.connect()
    await engine.disconnect()


async def test_completion_response_has_the_expected_fields(server_url, engine):
    body = {"model": engine.info.model, "prompt": make_request().prompt.tolist(), "temperature": 0, "max_tokens": 2}
    async with httpx.AsyncClient(base_url=server_url, timeout=480) as http:
        default_response, detailed_response, not_found_response = await asyncio.gather(
            *(
                http.post("/v1/completions", json=body | fields)
                for fields in ({}, {"logprobs": 0, "return_token_ids": True}, {"model": "no-such-model"})
            )
        )
    (default_choice,) = default_response.json()["choices"]
    (choice,) = detailed_response.json()["choices"]
    assert (default_choice["token_ids"], default_choice["logprobs"], default_choice["text"]) == (
        None,
        None,
        "The capital",
    )
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (body["prompt"], [504, 3575])
    assert choice["logprobs"].keys() == {"text_offset", "token_logprobs", "tokens", "top_logprobs"}
    assert detailed_response.json()["usage"]["prompt_tokens"] == len(body["prompt"])
    assert (not_found_response.status_code, not_found_response.json()["error"].keys()) == (
        404,
        {"message", "type", "param", "code"},
    )
