"""Weight updates of the embedded engine through the service, on small models with random weights."""

import contextlib

import numpy as np
import pytest

pytest.importorskip("torch")

from rollout_client import AsyncClient, ServiceError
from rollout_service.app import Service
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.settings import Settings
from tests.support.models import load_smollm
from tests.support.reference_model import recompute_logprobs
from tests.support.small_models import make_small_model
from tests.support.waiting import wait_until


class RepeatRequestEnvironment:
    """Answers every assistant message with a request for another."""

    def respond(self, message):
        return "Again."


@contextlib.asynccontextmanager
async def start_embedded_service(weights_root, **overrides):
    """Start a service on the checkpoint `weights_root/0`, and yield it with a client."""
    settings = Settings(
        model=str(weights_root / "0"),
        engine=["local"],
        local_dtype="float32",
        weights_root=weights_root,
        store=f"sqlite:///{weights_root}/db",
        port=0,
        drain_s=0,
        **overrides,
    )
    service = Service(settings, load_smollm())
    async with service.running(), AsyncClient(service.url, "run") as client:
        service.environments["repeat"] = EnvironmentSpec("repeat", RepeatRequestEnvironment)
        await service.wait_until_ready()
        yield service, client


async def test_each_span_matches_the_weights_of_its_version_across_20_mid_episode_updates(tmp_path):
    models = [make_small_model(seed=version) for version in range(21)]
    for version, model in enumerate(models):
        model.save_pretrained(tmp_path / str(version))
    # Random weights almost never sample the end-of-turn token, but they soon sample this stop string.
    task = {"prompt": "Go.", "env": "repeat", "n": 4, "sampling": {"stop": ["q"]}, "budget": {"max_turns": 6}}
    async with start_embedded_service(tmp_path, max_episodes=8) as (service, client):
        await client.submit([task | {"id": str(index)} for index in range(100)])
        batch = service.backend.pool.handles[0].engine.batch
        for version in range(1, 21):
            step_count = batch.step_count
            await wait_until(lambda step_count=step_count: batch.step_count > step_count + 5)
            if version % 3:
                await client.pause("abort" if version % 3 == 1 else "drain")
            await client.resume(version, weights=str(version))
        # Tasks start in order but finish in any order, so read all tasks before one that started on version 20.
        groups = []
        final_version_task_ids = set()
        async for group in client.stream():
            groups.append(group)
            if all(trajectory.segments[0].versions[0].version == 20 for trajectory in group.trajectories):
                final_version_task_ids.add(int(group.task_id))
            finished_task_ids = {int(group.task_id) for group in groups}
            if final_version_task_ids and set(range(min(final_version_task_ids))) <= finished_task_ids:
                break

    sampled_versions = set()
    mid_turn_update_count = 0
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        (segment,) = trajectory.segments
        mid_turn_update_count += len(segment.versions) - len(trajectory.turns)
        for span in segment.versions:
            mask = np.arange(span.end) >= span.start
            expected = recompute_logprobs(models[span.version], segment.token_ids[: span.end], mask)
            np.testing.assert_allclose(segment.logprobs[span.start : span.end], expected, atol=1e-3)
            sampled_versions.add(span.version)
    assert sampled_versions == set(range(21))
    assert mid_turn_update_count > 20


async def test_new_version_requires_valid_weights(tmp_path):
    make_small_model().save_pretrained(tmp_path / "0")
    make_small_model(num_hidden_layers=1).save_pretrained(tmp_path / "one-layer")
    async with start_embedded_service(tmp_path) as (_, client):
        for weights, expected_message in [
            (None, "samples a new version only from new weights"),
            ("..", "is outside weights_root"),
            ("one-layer", "lacks 9 tensors"),
        ]:
            with pytest.raises(ServiceError, match=expected_message):
                await client.resume(1, weights=weights)
        assert (await client.resume(0)).version == 0


async def test_updated_weights_are_reloaded_after_a_restart(tmp_path):
    make_small_model().save_pretrained(tmp_path / "0")
    updated_model = make_small_model(seed=1)
    updated_model.save_pretrained(tmp_path / "1")
    async with start_embedded_service(tmp_path) as (_, client):
        await client.resume(1, weights=tmp_path / "1")
    async with start_embedded_service(tmp_path) as (_, client):
        (group,) = await client.rollout([{"prompt": "Go.", "budget": {"max_turn_tokens": 8}}])
    (segment,) = group.trajectories[0].segments
    expected = recompute_logprobs(updated_model, segment.token_ids, segment.loss_mask)
    np.testing.assert_allclose(segment.logprobs[segment.prompt_length :], expected, atol=1e-3)
    assert segment.versions[0].version == 1
