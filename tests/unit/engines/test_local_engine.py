"""The embedded engine's batching, KV cache and sampler, on small models with random weights."""

# ruff: noqa: E402

import asyncio
import contextlib
import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from rollout_service.engines.local import LocalEngine
from rollout_service.engines.local.sampler import sample_token
from rollout_service.engines.protocol import GenerationRequest
from rollout_service.errors import SetupError
from rollout_service.policy.state import Policy
from rollout_service.settings import Settings
from rollout_service.task import Sampling
from tests.support.models import load_smollm
from tests.support.reference_model import recompute_logprobs
from tests.support.small_models import make_small_model

BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4  # Layers, key and value, KV heads, head_dim, bytes per float32.


@contextlib.asynccontextmanager
async def start_engine(model, model_directory, **overrides):
    model.save_pretrained(model_directory)
    settings = Settings(model=str(model_directory), engine=["local"], local_dtype="float32", **overrides)
    engine = LocalEngine(settings, load_smollm().tokenizer)
    await engine.connect()
    try:
        yield engine
    finally:
        await engine.disconnect()


async def generate_tokens(engine, prompt, max_tokens, seed=0, **sampling):
    request = GenerationRequest(np.array(prompt, np.int32), max_tokens, Sampling(**sampling), seed, ())
    return await engine.generate(request, Policy())


def assert_logprobs_match_forward_pass(model, prompt, output, temperature=1.0):
    mask = [0] * len(prompt) + [1] * len(output.ids)
    expected = recompute_logprobs(model, [*prompt, *output.ids], mask, temperature)
    np.testing.assert_allclose(output.logprobs, expected, atol=1e-3)


@pytest.mark.parametrize(("model_type", "config"), [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 16})])
async def test_logprobs_are_exact_under_prefix_caching_and_preemption(tmp_path, model_type, config):
    async def run_episode(seed):
        rng = random.Random(seed)
        prompt = [7] * rng.randint(1, 200) + [rng.randrange(1000) for _ in range(rng.choice([0, 40, 600]))]
        for _ in range(3):
            output = await generate_tokens(engine, prompt, rng.randint(1, 40), seed)
            generations.append((prompt, output))
            prompt = [*prompt, *output.ids.tolist(), 5, 6]

    model = make_small_model(model_type, **config)
    generations = []
    cache_bytes = 2048 * BYTES_PER_TOKEN
    async with start_engine(model, tmp_path, local_batch_size=8, local_cache_bytes=cache_bytes) as engine:
        await asyncio.gather(*map(run_episode, range(16)))
        assert engine.batch.cache.tensor.numel() * 4 <= cache_bytes
    for prompt, output in generations:
        assert_logprobs_match_forward_pass(model, prompt, output)


async def test_batched_requests_compute_each_token_once(tmp_path):
    prompt = list(range(100, 200))
    async with start_engine(make_small_model(), tmp_path) as engine:
        batch = engine.batch
        initial_token_count = batch.computed_token_count
        outputs = await asyncio.gather(*(generate_tokens(engine, prompt, 100, seed) for seed in range(8)))
        assert batch.step_count < 200
        assert batch.computed_token_count - initial_token_count == 99 + 8 * 100
        await asyncio.gather(*(generate_tokens(engine, [*prompt, *output.ids, 5, 6], 1) for output in outputs))
        assert batch.computed_token_count - initial_token_count == 99 + 8 * 103


async def test_output_depends_on_the_seed_and_not_on_the_batch(tmp_path):
    prompt = list(range(100, 200))
    async with start_engine(make_small_model(), tmp_path) as engine:
        batched = await asyncio.gather(*(generate_tokens(engine, prompt, 100, seed) for seed in range(8)))
        unbatched = await generate_tokens(engine, prompt, 100, seed=3)
    assert unbatched.ids.tolist() == batched[3].ids.tolist() != batched[4].ids.tolist()


async def test_cancelled_request_frees_its_cache_row(tmp_path):
    model = make_small_model()
    async with start_engine(model, tmp_path, local_batch_size=1) as engine:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(generate_tokens(engine, [1], 10**6), 0.05)
        output = await generate_tokens(engine, [1, 2, 3], 12, temperature=0.7)
    assert_logprobs_match_forward_pass(model, [1, 2, 3], output, 0.7)


async def test_stop_string_ends_the_generation(tmp_path):
    model = make_small_model()
    async with start_engine(model, tmp_path, local_batch_size=1) as engine:
        complete = await generate_tokens(engine, [1, 2, 3], 12, temperature=0.7)
        stop_string = load_smollm().tokenizer.decode(complete.ids[4:6].tolist())
        stopped = await generate_tokens(engine, [1, 2, 3], 12, temperature=0.7, stop=[stop_string], logprobs="raw")
    assert stopped.ids.tolist() == complete.ids[:6].tolist()
    assert stopped.stopped_by_string is True
    assert_logprobs_match_forward_pass(model, [1, 2, 3], stopped)


async def test_unsupported_attention_is_rejected_at_startup(tmp_path):
    model = make_small_model("gemma2", attn_logit_softcapping=0.01, query_pre_attn_scalar=1)
    with pytest.raises(SetupError, match="cannot run a Gemma2ForCausalLM exactly"):
        async with start_engine(model, tmp_path):
            pass


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"top_k": 2}, [8, 4, 0, 0, 0]),
        ({"top_p": 0.8}, [8, 4, 2, 0, 0]),
        ({"min_p": 0.3}, [8, 4, 0, 0, 0]),
        ({"repetition_penalty": 2.0}, [8**0.5, 2, 2, 1, 1]),
        ({"presence_penalty": np.log(2), "frequency_penalty": np.log(2)}, [8, 0.5, 2, 1, 1]),
    ],
    ids=str,
)
def test_tokens_are_sampled_from_the_distribution_of_the_reported_logprobs(sampling, weights):
    logits = torch.tensor([8.0, 4, 2, 1, 1]).log()
    expected = np.array(weights) / sum(weights)
    samples = [sample_token(logits, Sampling(**sampling), [0], [1, 1], uniform) for uniform in np.arange(500) / 500]
    tokens = [token for token, _ in samples]
    token_logprobs = [float(logprobs[token]) for token, logprobs in samples]
    np.testing.assert_allclose(np.bincount(tokens, minlength=5) / 500, expected, atol=0.003)
    np.testing.assert_allclose(np.exp(token_logprobs), expected[tokens], rtol=1e-5)
