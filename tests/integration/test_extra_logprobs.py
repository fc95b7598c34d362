"""Top logprobs and hint logprobs, from the engine's response to the serialized group."""

from types import SimpleNamespace

import numpy as np
import pytest

from rollout_client import ServiceError, Step, merge_steps
from rollout_client.invariants import check_trajectory
from rollout_client.types import Group
from rollout_client.wire import from_json, to_json
from rollout_service.testing import Fault, logprobs_of, tool_call
from tests.support.harness import make_script, start_service
from tests.support.models import SMOLLM, decode_ids, encode_text, load_smollm
from tests.support.sglang_service import ClockEnvironment, start_sglang_service
from tests.support.trajectories import assert_exact_logprobs

SCRIPT = make_script(f"<think>\nHm.\n</think>\n\n{tool_call('hour')}", "It is nine.")


def insert_hint(segment, model=None):
    """Return the token ids and loss mask of `segment` with the hint inserted into its prompt."""
    head, _, tail = decode_ids(segment.token_ids[: segment.prompt_length], model).rpartition("Go.")
    prompt = encode_text(f"{head}Go.\n\nIt is nine.{tail}", model)
    completion = slice(segment.prompt_length, None)
    return [*prompt, *segment.token_ids[completion]], np.array([0] * len(prompt) + [*segment.loss_mask[completion]])


def assert_scripted_top_and_hint_logprobs(trajectory):
    assert_exact_logprobs(trajectory)
    for segment in trajectory.segments:
        trained = segment.loss_mask == 1
        ids, mask = insert_hint(segment)
        np.testing.assert_array_equal(segment.hint_logprobs[trained], logprobs_of(ids)[mask == 1])
        np.testing.assert_array_equal(segment.top.token_ids.reshape(-1, 3), segment.token_ids[trained, None] + range(3))
        np.testing.assert_allclose(
            segment.top.logprobs.reshape(-1, 3), segment.logprobs[trained, None] - range(3), 1e-6
        )


@pytest.mark.parametrize("context", ["append", "rerender"])
async def test_top_and_hint_logprobs_stay_aligned_across_bridges_aborts_and_serialization(context):
    async with start_service(SCRIPT, {"clock": ClockEnvironment}) as harness:
        await harness.client.resume(3)
        harness.engine.fail(Fault.ABORT, None, Fault.SHORT_LOGPROBS)
        group = await harness.run_group(env="clock", context=context, hint="It is nine.", sampling={"top_logprobs": 3})
    trajectory = group.trajectories[0]
    assert_scripted_top_and_hint_logprobs(trajectory)
    assert from_json(to_json(group), Group) == group
    assert trajectory.segments[0].hint_version == 3
    sampling_requests = [request for request in harness.engine.requests if request["prompt_logprobs"] is None]
    assert len(sampling_requests) == 4
    assert not any("It is nine." in decode_ids(request["prompt"]) for request in sampling_requests)


@pytest.mark.parametrize("context", ["append", "rerender"])
async def test_invariant_check_detects_misaligned_top_and_hint_logprobs(context):
    async with start_service(SCRIPT, {"clock": ClockEnvironment}) as harness:
        trajectory = await harness.run_episode(
            env="clock", context=context, hint="It is nine.", sampling={"top_logprobs": 3}
        )
    segment = trajectory.segments[0]
    segment.top.token_ids = segment.top.token_ids[3:]
    segment.hint_logprobs = np.roll(segment.hint_logprobs, -1)
    violated_invariants = [violation.partition(":")[0] for violation in check_trajectory(trajectory, None)]
    assert violated_invariants == ["alignment", "logprobs"]


async def test_sglang_returns_top_and_hint_logprobs():
    async with start_sglang_service(SCRIPT) as harness:
        assert_scripted_top_and_hint_logprobs(
            await harness.run_episode(env="clock", hint="It is nine.", sampling={"top_logprobs": 3})
        )


async def test_hint_is_rejected_with_processed_logprobs_of_a_modified_distribution():
    async with start_service() as harness:
        with pytest.raises(ServiceError, match="raw distribution"):
            await harness.run_episode(hint="Hm.", sampling={"temperature": 0.7})


async def test_context_budget_reserves_tokens_for_the_hint():
    async with start_service(lambda _: "word " * 5000) as harness:
        trajectory = await harness.run_episode(
            hint="A long hint. " * 50, sampling={"temperature": 0.7, "logprobs": "raw"}
        )
    assert trajectory.stop_reason == "max_context"
    assert trajectory.segments[0].hint_logprobs.any()


def make_step_with_top_logprobs():
    return Step([1], [2, 3], loss_mask=[1, 0], top_ids=[[2, 7], [3, 8]], top_logprobs=[[-1, -2], [-3, -4]])


def test_merge_retains_the_top_logprobs_of_trained_tokens():
    first_step = make_step_with_top_logprobs()
    (merged,) = merge_steps([first_step, Step([1, 2, 3, 4], [5], top_ids=[[9, 5]], top_logprobs=[[-5, -6]])])
    assert (merged.top.k, merged.top.token_ids.tolist()) == (2, [2, 7, 9, 5])
    assert merged.top.logprobs.tolist() == [-1, -2, -5, -6]


def test_merge_rejects_top_logprobs_in_only_some_steps():
    first_step = make_step_with_top_logprobs()
    with pytest.raises(ValueError, match="in every step or in none"):
        merge_steps([first_step, Step([1, 2, 3], [4])])


class ContinuationEnvironment:
    """Answers every assistant message with a request for more."""

    def respond(self, message):
        return "More."


@pytest.mark.real_engine
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("engine", ["embedded", "vllm"])
async def test_top_and_hint_logprobs_match_a_forward_pass_on_real_weights(engine, request):
    torch = pytest.importorskip("torch")
    from tests.support.reference_model import BF16_TOLERANCE, FP32_TOLERANCE, load_smollm_weights, recompute_logprobs

    url = "local" if engine == "embedded" else request.getfixturevalue("vllm_url")
    tolerance = FP32_TOLERANCE if engine == "embedded" else BF16_TOLERANCE
    task = {"n": 4, "budget": {"max_turns": 2, "max_turn_tokens": 24}, "sampling": {"top_logprobs": 4, "seed": 1}}
    async with start_service(
        envs={"continuation": ContinuationEnvironment},
        model=load_smollm(),
        engine=SimpleNamespace(url=url),
        name=SMOLLM,
    ) as harness:
        group = await harness.run_group(env="continuation", hint="It is nine.", **task)
    model = load_smollm_weights()
    differences = []
    for (segment,) in (trajectory.segments for trajectory in group.trajectories):
        trained_indices = np.flatnonzero(segment.loss_mask)
        with torch.inference_mode():
            logits = model(torch.tensor([segment.token_ids.tolist()])).logits[0, trained_indices - 1]
        logprobs = logits.log_softmax(-1).numpy()
        top_ids = segment.top.token_ids.reshape(-1, 4)
        top_logprobs = segment.top.logprobs.reshape(-1, 4)
        expected_hint_logprobs = recompute_logprobs(model, *insert_hint(segment, load_smollm()))
        candidate_error = np.abs(np.take_along_axis(logprobs, top_ids, 1) - top_logprobs).mean()
        ranking_error = np.abs(-np.sort(-logprobs)[:, :4] - top_logprobs).mean()
        hint_error = np.abs(expected_hint_logprobs - segment.hint_logprobs[trained_indices]).mean()
        hint_effect = np.abs(segment.logprobs - segment.hint_logprobs)[trained_indices].mean()
        differences.append((candidate_error, ranking_error, hint_error, hint_effect))
    *mean_errors, mean_hint_effect = np.mean(differences, 0)
    assert max(mean_errors) < 1.5 * tolerance < mean_hint_effect
