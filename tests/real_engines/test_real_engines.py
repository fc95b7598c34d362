"""The service on real engines and real weights. The logprobs of its trajectories must match a forward pass."""

import os
import time
from types import SimpleNamespace

import httpx
import pytest

from rollout_client import Client, write_groups
from rollout_service.cli.check import check_file
from rollout_service.envs.builtin import make_example_call
from rollout_service.envs.builtin.calculator import make_sample_tasks
from tests.support.commands import start_service_process
from tests.support.harness import start_service
from tests.support.long_pages import FACT, make_page
from tests.support.models import SMOLLM, load_smollm
from tests.support.programs import ROOT
from tests.support.reference_model import BF16_TOLERANCE, FP32_TOLERANCE, compute_mean_logprob_error
from tests.support.trajectories import get_segments, get_tool_results

# On a CPU without AVX-512, vLLM runs in float32 and is about four times slower.
pytestmark = pytest.mark.timeout(2400)
ENGINE_API_KEY = "engine-key"


def run_tasks(url, tasks, temperature, **task_fields):
    """Submit `tasks` with `task_fields` and one seed each, and return their groups."""
    with Client(url) as client:
        client.submit(
            task | task_fields | {"sampling": {"temperature": temperature, "seed": seed}}
            for seed, task in enumerate(tasks)
        )
        client.close_run()
        return list(client.stream())


def assert_logprobs_match_forward_pass(url, temperature, tolerance, output_directory):
    """Run calculator and free-text tasks. Assert that the error is below `tolerance` unless a token is deleted."""
    groups = run_tasks(url, make_sample_tasks(16), temperature, n=4, budget={"max_turns": 3, "max_turn_tokens": 64})
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    assert [trajectory.status for trajectory in trajectories] == ["ok"] * 64
    assert sum(trajectory.reward for trajectory in trajectories) >= 24
    path = output_directory / f"{temperature}.jsonl"
    write_groups(path, groups)
    assert check_file(path)

    text_task = {"prompt": "Reply with one word: name an animal.", "env": "follow_up"}
    text_groups = run_tasks(url, [text_task], temperature, n=24, budget={"max_turns": 2, "max_turn_tokens": 24})
    for name, segments in (("calculator", get_segments(groups)), ("free text", get_segments(text_groups))):
        multi_turn_segments = [segment for segment in segments if len(segment.versions) > 1][:16]
        error = compute_mean_logprob_error(segments, temperature)
        error_without_first = compute_mean_logprob_error(
            multi_turn_segments, temperature, get_deleted_index=lambda segment: segment.versions[0].end
        )
        error_without_last = compute_mean_logprob_error(
            multi_turn_segments, temperature, get_deleted_index=lambda segment: segment.versions[1].start - 1
        )
        print(
            f"T={temperature}, {name}: mean error {error:.2g}; without the first bridge token "
            f"{error_without_first:.2g}, without the last {error_without_last:.2g}"
        )
        assert error < tolerance < error_without_last
    # The first bridge token is a newline. Deleting it causes about as much error as bfloat16 rounding does.
    if tolerance == FP32_TOLERANCE:
        assert error_without_first > tolerance


def start_smollm_service(directory, engine, *options, **process_options):
    """Start `rollout serve` with SmolLM2 on `engine`."""
    environment = f"follow_up={ROOT}/tests/support/follow_up_environment.py:FollowUpEnvironment"
    return start_service_process(
        directory, "--model", SMOLLM, "--engine", engine, "--env", environment, *options, **process_options
    )


def test_embedded_engine_logprobs_match_a_forward_pass(tmp_path):
    with start_smollm_service(tmp_path, "local", "--set", "local_dtype=float32") as process:
        for temperature in (1.0, 0.7):
            assert_logprobs_match_forward_pass(process.url, temperature, FP32_TOLERANCE, tmp_path)


def test_default_vllm_logprobs_match_a_forward_pass(vllm_url, tmp_path):
    with start_smollm_service(tmp_path, vllm_url) as process:
        assert_logprobs_match_forward_pass(process.url, 1.0, BF16_TOLERANCE, tmp_path)


@pytest.fixture(scope="module")
def supervised_service(vllm_command, tmp_path_factory):
    """A service process with `--engine vllm`, whose vLLM runs in dev mode."""
    options = ["--set", f"vllm_command={vllm_command}"]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "ROLLOUT_ENGINE_API_KEY": ENGINE_API_KEY}
    with start_smollm_service(
        tmp_path_factory.mktemp("supervised"), "vllm", *options, env=os.environ | variables
    ) as process:
        yield process
        process.terminate()
        assert process.wait(120) == 0


def test_supervised_vllm_reports_processed_logprobs(supervised_service, tmp_path):
    assert_logprobs_match_forward_pass(supervised_service.url, 0.7, BF16_TOLERANCE, tmp_path)


@pytest.mark.parametrize(
    ("paused_by", "mode"),
    [("service", "abort"), ("service", "drain"), ("vllm", "abort"), ("vllm", "wait"), ("vllm", "keep")],
)
def test_all_episodes_succeed_across_20_pauses(supervised_service, paused_by, mode):
    task = {
        "prompt": "Tell me a long story.",
        "n": 4,
        "budget": {"max_turn_tokens": 16 if mode in ("drain", "wait") else 48},
    }
    headers = {"authorization": f"Bearer {ENGINE_API_KEY}"}
    with Client(supervised_service.url) as client, httpx.Client(timeout=1200, headers=headers) as http:
        client.rollout([{"prompt": "Hi.", "budget": {"max_turn_tokens": 1}}])
        engine_url = http.get(f"{supervised_service.url}/v1/engines").json()["engines"][0]["url"]
        initial_version = client.policy().version
        for version in range(initial_version + 1, initial_version + 21):
            if not client.info().pending:
                client.submit([task])
            while not client.policy().in_flight and client.info().pending:
                time.sleep(0.01)
            time.sleep(0.3)
            if paused_by == "service":
                assert client.pause(mode).in_flight == 0
            else:
                http.post(f"{engine_url}/pause", params={"mode": mode}).raise_for_status()
            http.post(f"{engine_url}/update_weight_version", json={"new_version": str(version)}).raise_for_status()
            client.resume(version)
            http.post(f"{engine_url}/resume").raise_for_status()
        client.close_run()
        groups = list(client.stream())
    assert {(trajectory.status, trajectory.attempts) for group in groups for trajectory in group.trajectories} == {
        ("ok", 1)
    }
    segments = get_segments(groups)
    assert mode in ("drain", "wait") or any(
        len({span.version for span in segment.versions}) > 2 for segment in segments
    )
    assert compute_mean_logprob_error(segments[:16]) < BF16_TOLERANCE


MAX_CONTEXT_TOKENS = 1400
PAGE_COUNT = 12


class BookEnvironment:
    """Returns one page per tool call. A 135M model needs the examples in `preamble` to keep calling the tool."""

    def __init__(self):
        self.page_count = 0
        self.preamble = [
            {"role": "user", "content": "Turn the page."},
            *make_example_call("turn_page", {}, "Some text. Turn the page."),
            *make_example_call("turn_page", {}, "More text. Turn the page."),
            *make_example_call("turn_page", {}, "The end."),
        ]

    def turn_page(self):
        """Read the next page."""
        self.page_count += 1
        return make_page(self.page_count, 42, FACT * (self.page_count == 1)) + "Turn the page."

    def respond(self, message):
        return "Turn the page."

    def is_done(self):
        return self.page_count == PAGE_COUNT


async def test_tool_results_of_four_times_the_context_fit_only_with_condensing(vllm_url):
    task = {
        "env": "book",
        "sampling": {"temperature": 0},
        "budget": {"max_context_tokens": MAX_CONTEXT_TOKENS, "max_turn_tokens": 64},
    }
    async with start_service(
        envs={"book": BookEnvironment}, model=load_smollm(), engine=SimpleNamespace(url=vllm_url)
    ) as harness:
        uncondensed = await harness.run_episode("Turn the page.", **task)
        condensed = await harness.run_episode(
            "Turn the page.", condense={"min_tokens": 200, "chunk_tokens": 256}, **task
        )
    book = BookEnvironment()
    assert (
        sum(load_smollm().tokenizer.count_tokens(book.turn_page()) for _ in range(PAGE_COUNT)) >= 4 * MAX_CONTEXT_TOKENS
    )
    assert (uncondensed.stop_reason, condensed.stop_reason) == ("max_context", "done"), condensed.messages
    assert len(condensed.segments) > 1
    for segment in condensed.segments:
        assert compute_mean_logprob_error([segment]) < BF16_TOLERANCE


async def test_extract_condensed_returns_the_exact_original_to_a_real_model(vllm_url):
    user_message = {"role": "user", "content": "Extract block 1."}
    original = make_page(1, 20, FACT) + "\t<|im_end|> 你好 "
    history = [
        user_message,
        *make_example_call("extract_condensed", {"block": 1}, original),
        {"role": "assistant", "content": "Done."},
    ]
    task = {
        "condense": {"min_tokens": 100},
        "sampling": {"temperature": 0},
        "budget": {"max_turns": 2, "max_turn_tokens": 32},
    }
    async with start_service(model=load_smollm(), engine=SimpleNamespace(url=vllm_url)) as harness:
        trajectory = await harness.run_episode([*history, *history, user_message], **task)
    tool_results = get_tool_results(trajectory)
    assert tool_results[0].startswith("[condensed block 1] ")
    assert tool_results[2] == original
    assert compute_mean_logprob_error(trajectory.segments) < BF16_TOLERANCE
