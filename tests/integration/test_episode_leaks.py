"""Secrets, traces and unbounded tool results stay out of episodes."""

import os

import pytest

from rollout_service.errors import redact_message_content, register_secrets
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.models import decode_ids
from tests.support.trajectories import assert_exact_logprobs, get_tool_results

API_KEY = "key-that-must-not-leak"


class LeakingEnv:
    def reset(self):
        return f"Observation: {API_KEY}"

    def show(self) -> dict:
        """Show the configuration."""
        return {"key": API_KEY}

    def respond(self, message):
        return f"Feedback: {API_KEY}"


class VerboseEnv:
    def read(self) -> str:
        """Read a long text."""
        return "word " * 2000


async def test_secret_in_an_environment_text_reaches_neither_tokens_nor_messages():
    script = make_script(tool_call("show"), "Done.")
    async with start_service(script, {"leaking": LeakingEnv}, api_key=API_KEY) as harness:
        trajectory = await harness.run_episode(env="leaking", budget={"max_turns": 2})
    assert_exact_logprobs(trajectory)
    assert API_KEY not in str(trajectory.messages) and str(trajectory.messages).count("[secret]") == 3
    assert API_KEY not in decode_ids(trajectory.segments[0].token_ids)


def test_password_that_is_an_ordinary_word_does_not_corrupt_messages(monkeypatch):
    monkeypatch.setattr("rollout_service.errors._secrets", [])
    register_secrets("postgres")
    assert redact_message_content("Install postgres.") == "Install postgres."


@pytest.mark.parametrize(("configured", "expected"), [({}, "1"), ({"OPENAI_AGENTS_DISABLE_TRACING": "0"}, "0")])
async def test_agents_sdk_tracing_is_disabled_unless_requested(monkeypatch, configured, expected):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "")  # This restores the variable after the test.
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    os.environ.update(configured)
    async with start_service():
        assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == expected


@pytest.mark.parametrize("budget", [{"max_turns": 1}, {"on_overflow": "stop"}, {"on_overflow": "trim"}])
async def test_results_of_the_last_turn_share_the_context_limit(budget):
    async with start_service(make_script(tool_call("read") * 20), {"verbose": VerboseEnv}) as harness:
        trajectory = await harness.run_episode(env="verbose", budget=budget | {"max_context_tokens": 2000})
    results = get_tool_results(trajectory)
    assert len(results) >= 20 and sum(result.count("word") for result in results) <= 2000
