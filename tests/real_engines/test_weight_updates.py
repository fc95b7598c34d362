"""The service loads weights into real vLLM servers. A span must match a forward pass under its version's weights."""

import asyncio
import itertools
from types import SimpleNamespace

import httpx
import numpy as np
import peft
import psutil
import pytest
import torch

from rollout_client import AsyncClient, ServiceError
from tests.support.commands import start_service_process
from tests.support.reference_model import FP32_TOLERANCE, recompute_logprobs
from tests.support.small_models import VLLM_FLAGS, make_vllm_model, save_with_tokenizer
from tests.support.trajectories import get_segments
from tests.support.vllm_server import start_vllm

pytestmark = pytest.mark.timeout(2400)
MIN_ERROR_OF_OTHER_WEIGHTS = 0.1
TASK = {"prompt": "Tell me a story.", "n": 2, "budget": {"max_turn_tokens": 150}}


@pytest.fixture(scope="module")
def cluster(vllm_command, tmp_path_factory):
    """A service with `--engine vllm`, and the URL of a second vLLM. Both start with the weights of seed 0."""
    root = tmp_path_factory.mktemp("weights")
    model_directory = save_with_tokenizer(make_vllm_model(0), root / "initial")
    options = ["--model", model_directory, "--engine", "vllm", "--set", f"weights_root={root}"]
    options += ["--set", f"vllm_command={vllm_command}", "--set", f"vllm_args={' '.join(VLLM_FLAGS)}"]
    flags = [*VLLM_FLAGS, "--logprobs-mode", "processed_logprobs"]
    with (
        start_service_process(root, *options) as process,
        start_vllm(vllm_command, root, model_directory, flags, dev_mode=True) as second_url,
    ):
        yield SimpleNamespace(process=process, url=process.url, root=root, second_url=second_url)
        process.terminate()
        process.wait(120)


@pytest.fixture
async def http(cluster):
    async with httpx.AsyncClient(base_url=cluster.url, timeout=600) as client:
        yield client


def compute_span_errors(segment, model):
    """Return the largest logprob error under `model` in each version span of `segment`."""
    errors = np.zeros(len(segment.token_ids))
    errors[segment.loss_mask == 1] = recompute_logprobs(model, segment.token_ids, segment.loss_mask)
    errors = np.abs(errors - segment.logprobs)
    return [errors[span.start : span.end].max() for span in segment.versions]


async def get_weight_versions(http):
    return [engine["weight_version"] for engine in (await http.get("/v1/engines")).json()["engines"]]


async def wait_for_weight_versions(http, expected):
    while await get_weight_versions(http) != expected:
        await asyncio.sleep(0.2)


async def test_two_lora_policies_are_updated_in_turn_on_one_engine(cluster, http):
    def make_adapter(seed):
        config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        base = make_vllm_model(0)
        torch.manual_seed(seed)
        return peft.get_peft_model(base, config).eval()

    await wait_for_weight_versions(http, [0])
    task = {"prompt": "Tell me a story.", "n": 2, "budget": {"max_turn_tokens": 16}}
    seeds = itertools.count(1)
    adapters = {}
    async with AsyncClient(cluster.url, "a") as first, AsyncClient(cluster.url, "b") as second:
        for client in (first, second):
            await client.configure(policy=client.run)
        for version, updated in itertools.product((1, 2), (first, second)):
            adapters[updated.run, version] = make_adapter(next(seeds))
            await updated.publish_weights(adapters[updated.run, version], version, cluster.root)
            clients = [client for client in (first, second) if (client.run, 1) in adapters]
            for client, groups in zip(
                clients, await asyncio.gather(*(c.rollout([task]) for c in clients)), strict=True
            ):
                expected = client.run, (await client.policy()).version
                for segment, (key, adapter) in itertools.product(get_segments(groups), adapters.items()):
                    (error,) = compute_span_errors(segment, adapter)
                    assert segment.versions[0].version == expected[1]
                    assert error < FP32_TOLERANCE if key == expected else error > MIN_ERROR_OF_OTHER_WEIGHTS
        for client in (first, second):
            await client.delete_run()
            (await http.delete(f"/v1/policies/{client.run}")).raise_for_status()


async def test_spans_match_their_checkpoints_through_10_updates_a_crash_and_a_new_engine(cluster, http):
    models = [make_vllm_model(seed) for seed in range(11)]
    await wait_for_weight_versions(http, [0])
    async with AsyncClient(cluster.url, "full") as client:
        for version in range(1, 11):
            if version == 3:
                (await http.post("/v1/engines", json={"url": cluster.second_url})).raise_for_status()
                await wait_for_weight_versions(http, [2, 2])
            if version == 8:
                await wait_for_weight_versions(http, [7, 7])
            await client.submit([TASK])
            while not (await client.policy()).in_flight:
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.2)
            if version == 5:
                (subreaper,) = psutil.Process(cluster.process.pid).children()
                subreaper.children()[0].kill()
            await client.publish_weights(models[version], version, cluster.root)
        await client.close_run()
        groups = [group async for group in client.stream()]
    assert await get_weight_versions(http) == [10, 10]
    assert {trajectory.status for group in groups for trajectory in group.trajectories} == {"ok"}

    segments = get_segments(groups)
    assert sum(len({span.version for span in segment.versions}) > 1 for segment in segments) >= 10
    own_errors = []
    neighbour_errors = []
    for segment in segments:
        versions = {span.version + offset for span in segment.versions for offset in (-1, 0, 1)} & set(range(11))
        errors = {version: compute_span_errors(segment, models[version]) for version in versions}
        for index, span in enumerate(segment.versions):
            own_errors.append(errors[span.version][index])
            neighbour_errors += [errors[v][index] for v in (span.version - 1, span.version + 1) if v in errors]
    print(
        f"{len(own_errors)} spans: error at most {max(own_errors):.2g}; neighbours at least {min(neighbour_errors):.2g}"
    )
    assert max(own_errors) < FP32_TOLERANCE < min(neighbour_errors)


async def test_checkpoint_that_vllm_cannot_load_changes_no_version_and_no_weights(cluster, http):
    model = make_vllm_model(20)
    damaged = make_vllm_model(21)
    damaged.register_buffer("unknown_tensor", damaged.model.norm.weight.detach().clone())
    async with AsyncClient(cluster.url, "failure") as client:
        await client.publish_weights(model, 20, cluster.root)
        with pytest.raises(ServiceError, match="failed to load them"):
            await client.publish_weights(damaged, 21, cluster.root)
        groups = await client.rollout([{"prompt": "Tell me a story.", "n": 4, "budget": {"max_turn_tokens": 16}}])
        await client.resume(0)
        initial_groups = await client.rollout([{"prompt": "Tell me a story.", "budget": {"max_turn_tokens": 16}}])
    for version, weights, sampled in ((20, model, groups), (0, make_vllm_model(0), initial_groups)):
        for segment in get_segments(sampled):
            assert segment.versions[0].version == version
            assert max(compute_span_errors(segment, weights)) < FP32_TOLERANCE
