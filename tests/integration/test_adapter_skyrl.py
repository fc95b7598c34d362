"""The `skyrl` adapter, with SkyRL-Gym's built-in environments and a custom one."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

from rollout_service.errors import SetupError
from tests.support.harness import make_script, start_service
from tests.support.models import decode_ids
from tests.support.servers import SERVERS_DIRECTORY
from tests.support.trajectories import assert_exact_logprobs

GOLD_ARGS = {"reward_spec": {"ground_truth": "84"}}


def make_env_config(id, isolated=False, **options):
    return {"gym": {"target": "skyrl", "isolated": isolated, "options": {"id": id, **options}}}


@pytest.fixture
def parrot_options(tmp_path):
    config = {"rules": "Be brief.", "close_log": str(tmp_path / "close_log")}
    return {
        "id": f"{SERVERS_DIRECTORY}/skyrl_parrot.py:ParrotEnvironment",
        "config": config,
        "extras": {"max_turns": 2},
    }


async def test_gsm8k_scores_a_single_completion():
    async with start_service(make_script("#### 84"), env=make_env_config("gsm8k")) as harness:
        correct = await harness.run_episode("12 * 7?", env="gym", args=GOLD_ARGS)
        incorrect = await harness.run_episode(env="gym", args={"reward_spec": {"ground_truth": "1"}})
        truncated = await harness.run_episode(env="gym", args=GOLD_ARGS, budget={"max_turn_tokens": 1})
        invalid = await harness.run_episode(env="gym")
    assert_exact_logprobs(correct)
    assert [message["content"] for message in correct.messages] == ["12 * 7?", "#### 84"]
    assert (correct.stop_reason, correct.reward, incorrect.reward, truncated.reward) == ("done", 1, 0, 0)
    assert "reward_spec field is required" in invalid.error.message


async def test_multi_turn_gsm8k_rewards_each_step():
    async with start_service(make_script("#### 80", "#### 84"), env=make_env_config("gsm8k_multi_turn")) as harness:
        trajectory = await harness.run_episode(env="gym", args=GOLD_ARGS | {"max_turns": 2})
    assert_exact_logprobs(trajectory)
    assert trajectory.messages[2]["role"] == "user" and "only the final" in trajectory.messages[2]["content"]
    assert ([turn.reward for turn in trajectory.turns], trajectory.reward) == ([0.1, 1], 1.1)


async def test_text2sql_receives_its_config_and_the_reasoning(tmp_path):
    directory = tmp_path / "spider/database/zoo"
    directory.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(directory / "zoo.sqlite")) as database:
        database.executescript("CREATE TABLE pets (name); INSERT INTO pets VALUES ('Rex')")
    query = "SELECT name FROM pets"
    script = make_script(f"<think>Look.</think><sql>{query}</sql>", f"<think>Good.</think><solution>{query}</solution>")
    args = {"db_id": "zoo", "data": "spider", "reward_spec": {"ground_truth": query}}
    async with start_service(script, env=make_env_config("text2sql", config={"db_path": str(tmp_path)})) as harness:
        trajectory = await harness.run_episode(env="gym", args=args, sampling={"stop": ["</sql>", "</solution>"]})
    assert_exact_logprobs(trajectory)
    assert "Rex" in trajectory.messages[2]["content"]
    assert (trajectory.stop_reason, trajectory.reward) == ("done", 1)


@pytest.mark.parametrize(
    "overrides", [{}, {"isolated": True}, {"id": "parrot", "imports": ["tests.support.servers.skyrl_parrot"]}], ids=str
)
async def test_custom_class_sets_the_prompt_but_cannot_rewrite_a_turn(parrot_options, tmp_path, overrides):
    async with start_service(make_script("One.", "Two."), env=make_env_config(**parrot_options | overrides)) as harness:
        group = await harness.run_group([{"role": "user", "content": "Go."}], env="gym", n=2)
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
        assert [message["content"] for message in trajectory.messages] == [
            "Be brief.",
            "Go.",
            "One.",
            "Heard:\n\nOne.",
            "Two.",
        ]
        assert "Rewritten" not in decode_ids(trajectory.segments[0].token_ids)
        assert trajectory.reward == 1
    assert (tmp_path / "close_log").read_text() == "xx"


async def test_empty_observations_continue_until_the_max_turns_in_args(parrot_options):
    async with start_service(make_script("hush"), env=make_env_config(**parrot_options)) as harness:
        trajectory = await harness.run_episode(env="gym", args={"max_turns": 3})
    assert_exact_logprobs(trajectory)
    assert (len(trajectory.turns), trajectory.stop_reason) == (3, "done")


async def test_inline_observations_continue_the_turn(parrot_options):
    async with start_service(make_script("One."), env=make_env_config(**parrot_options, inline=True)) as harness:
        trajectory = await harness.run_episode(env="gym")
    assert_exact_logprobs(trajectory)
    assert trajectory.messages[2:] == [{"role": "assistant", "content": "One.Heard:\n\nOne.One."}]


async def test_step_exception_fails_the_episode_and_closes_each_attempt(parrot_options, tmp_path):
    async with start_service(make_script("break"), env=make_env_config(**parrot_options), max_attempts=2) as harness:
        trajectory = await harness.run_episode(env="gym")
    assert (trajectory.reward, trajectory.error.code) == (None, "environment")
    assert "the backend is gone" in trajectory.error.message
    assert (tmp_path / "close_log").read_text() == "xx"


async def test_unknown_id_error_lists_the_registered_ids():
    with pytest.raises(SetupError, match=r"'gsm9k'.*gsm8k"):
        async with start_service(env=make_env_config("gsm9k")):
            pass


def test_adapters_import_extras_lazily_and_name_a_missing_one():
    code = """
import asyncio, sys
from rollout_service.envs.adapters import mcp, openenv, skyrl
from rollout_service.envs.registry import open_environments
from rollout_service.errors import SetupError
from rollout_service.settings import EnvSettings

assert not {"mcp", "skyrl_gym", "pandas"} & sys.modules.keys()
del sys.modules[skyrl.__name__]
sys.modules.update(mcp=None, skyrl_gym=None)
for name, options in ("mcp", {"command": ["true"]}), ("skyrl", {"id": "gsm8k"}):
    try:
        asyncio.run(open_environments({name: EnvSettings(options=options)}).__aenter__())
    except SetupError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "install the `mcp` extra" in result.stdout and "install the `skyrl` extra" in result.stdout, result.stderr
