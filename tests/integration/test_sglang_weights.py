"""Weight loads, adapters and restarts on the fake server of each SGLang version."""

import asyncio
import contextlib

import pytest

from rollout_client import ServiceError
from tests.support.checkpoints import write_adapter, write_checkpoint
from tests.support.fake_sglang import OLDEST_VERSION, VERSIONS, FakeSglang
from tests.support.harness import start_service
from tests.support.policy_scripts import get_versions
from tests.support.waiting import wait_until


@contextlib.asynccontextmanager
async def start_weights_service(weights_root, **info):
    """Yield a harness whose engine's completion is the name of the weights that sample it."""
    async with (
        FakeSglang(lambda turn: engine.get_weights_name(turn.request), **info) as engine,
        start_service(engine=engine, weights_root=weights_root) as harness,
    ):
        yield harness


async def sample_weights(harness):
    """Run an episode, and return its versions and the name of the weights that sampled it."""
    trajectory = await harness.run_episode()
    return get_versions(trajectory), trajectory.messages[-1]["content"]


@pytest.mark.parametrize("version", VERSIONS)
async def test_checkpoint_is_loaded_again_after_a_restart(version, tmp_path):
    async with start_weights_service(tmp_path, version=version) as harness:
        await harness.client.resume(1, weights=write_checkpoint(tmp_path / "step-1"))
        assert await sample_weights(harness) == ([1], "step-1")
        harness.engine.restart()
        assert await sample_weights(harness) == ([1], "step-1")


@pytest.mark.parametrize("version", VERSIONS)
async def test_version_zero_restores_the_initial_weights(version, tmp_path):
    async with start_weights_service(tmp_path, version=version) as harness:
        await harness.client.resume(1, weights=write_checkpoint(tmp_path / "step-1"))
        await harness.client.resume(0)
        assert await sample_weights(harness) == ([0], "initial")


@pytest.mark.parametrize("version", VERSIONS)
async def test_only_the_current_adapter_is_loaded_after_an_update_and_a_restart(version, tmp_path):
    async with start_weights_service(tmp_path, version=version, enable_lora=True) as harness:
        for step in (1, 2):
            await harness.client.resume(step, weights=write_adapter(tmp_path / f"lora-{step}"))
        await wait_until(lambda: len(harness.engine.adapters) == 1)
        assert await sample_weights(harness) == ([2], "lora-2")
        harness.engine.restart()
        assert await sample_weights(harness) == ([2], "lora-2")


async def test_failed_load_is_reported_and_its_weights_are_never_sampled(tmp_path):
    async with start_weights_service(tmp_path) as harness:
        harness.engine.fails_loads = True
        with pytest.raises(ServiceError, match="Failed to update weights"):
            await harness.client.resume(1, weights=write_checkpoint(tmp_path / "step-1"))
        harness.engine.fails_loads = False
        assert await sample_weights(harness) == ([0], "initial")


@pytest.mark.parametrize(
    ("info", "write_weights", "expected_flag"),
    [
        ({}, write_adapter, "--enable-lora"),
        (
            {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": "/models/draft"},
            write_checkpoint,
            "--speculative-draft-model-path",
        ),
    ],
)
async def test_unsupported_update_names_the_flag(info, write_weights, expected_flag, tmp_path):
    async with start_weights_service(tmp_path, **info) as harness:
        with pytest.raises(ServiceError, match=expected_flag):
            await harness.client.resume(1, weights=write_weights(tmp_path / "step-1"))
        assert await sample_weights(harness) == ([0], "initial")


async def test_response_with_only_an_end_label_is_discarded_if_it_overlaps_an_update(tmp_path):
    async with start_weights_service(tmp_path, version=OLDEST_VERSION) as harness:
        engine = harness.engine
        engine.block_until_abort = True
        sample_task = asyncio.create_task(sample_weights(harness))
        await wait_until(lambda: engine.abort_events)
        engine.block_until_abort = False
        engine.model_path = "sent-1"
        await harness.client.resume(1)
        await wait_until(lambda: engine.label == "1")
        for aborted in engine.abort_events.values():
            aborted.set()
        assert await sample_task == ([1], "sent-1")
