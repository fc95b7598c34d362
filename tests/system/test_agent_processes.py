"""Agents that run in their own processes, as isolated classes or as commands."""

import asyncio
import json
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

from rollout_client import AsyncClient
from rollout_service.errors import SetupError
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.commands import start_service_process
from tests.support.harness import make_script, start_service
from tests.support.manual import get_code_blocks
from tests.support.models import SMOLLM, load_smollm
from tests.support.process_state import read_running_pids
from tests.support.programs import ROOT
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until

AGENT_FILE = ROOT / "tests/support/faulty_agents.py"
AGENT_SETTINGS = {
    "class": {"target": f"{AGENT_FILE}:FaultyAgent"},
    "command": {"command": [sys.executable, str(AGENT_FILE)], "options": {"args": ["behavior", "pid_file", "status"]}},
}
recorded_outputs = []


def record_output(environments, **_):
    recorded_outputs.extend(environment.output for environment in environments)
    return [0.0] * len(environments)


@pytest.mark.parametrize("kind", AGENT_SETTINGS)
async def test_faulty_agent_fails_only_its_episode_and_leaves_no_process(kind, tmp_path):
    pid_file = tmp_path / "pid_file"
    async with start_service(env={"agent": AGENT_SETTINGS[kind]}, max_attempts=1) as harness:

        def run_agent(behavior, **task):
            return harness.run_episode(env="agent", args={"behavior": behavior, "pid_file": str(pid_file)}, **task)

        assert_exact_logprobs(await run_agent("returns"))
        raised, died, hung, succeeded = await asyncio.gather(
            run_agent("raises"), run_agent("dies"), run_agent("hangs", budget={"timeout_s": 3}), run_agent("returns")
        )
        assert_exact_logprobs(succeeded)
        assert (raised.error.code, hung.error.code, died.status) == ("agent", "deadline", "failed")
        assert "KeyError: 'bug'" in raised.error.message and len(pid_file.read_text().split()) == 15
        await wait_until(lambda: not read_running_pids(pid_file))


async def test_agents_and_their_children_end_when_the_service_is_killed(tmp_path):
    pid_file = tmp_path / "pid_file"
    config = tmp_path / "config.toml"
    command_settings = AGENT_SETTINGS["command"]
    config.write_text(
        f"env.class.target = {json.dumps(AGENT_SETTINGS['class']['target'])}\n"
        f"env.command.command = {json.dumps(command_settings['command'])}\n"
        f"env.command.options.args = {json.dumps(command_settings['options']['args'])}\n"
    )
    async with ScriptedVllm(load_smollm()) as engine:
        service_context = start_service_process(tmp_path, "--model", SMOLLM, "--engine", engine.url, "--config", config)
        process = await asyncio.to_thread(service_context.__enter__)
        try:
            async with AsyncClient(process.url) as client:
                await client.submit(
                    {"prompt": "Go.", "env": name, "args": {"behavior": "hangs", "pid_file": str(pid_file)}}
                    for name in AGENT_SETTINGS
                )
            await wait_until(lambda: len(read_running_pids(pid_file)) == 6, 60)
        finally:
            service_context.__exit__(None, None, None)
    await wait_until(lambda: not read_running_pids(pid_file))


async def test_command_gets_its_task_as_data_and_only_allowed_variables(monkeypatch):
    for name in ("ROLLOUT_ENGINE_API_KEY", "OPENAI_API_KEY", "HF_TOKEN", "PGPASSWORD"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("SEARCH_KEY", "inherited")
    options = {"inherit": ["SEARCH_KEY"], "variables": {"MODE": "fast"}, "args": ["reward"], "reports_reward": True}
    table = AGENT_SETTINGS["command"] | {"options": options, "rewards": [f"{__name__}:record_output"]}
    prompt = "--help $(touch x); `y` 'z' 你好\r\n"
    async with start_service(env={"agent": table}, max_attempts=2) as harness:
        trajectory = await harness.run_episode(prompt, env="agent", args={"reward": {"right": 1, "fast": 0.5}})
    assert (trajectory.messages[0]["content"], trajectory.reward) == (prompt, 1.5)
    completion, _, variables_json = recorded_outputs[-1].partition("\n")
    variables = json.loads(variables_json)
    assert (completion, variables["SEARCH_KEY"], variables["MODE"]) == ("Done.", "inherited", "fast")
    assert "secret" not in variables.values() and variables["ANTHROPIC_API_KEY"] == variables["OPENAI_API_KEY"]
    assert f"{variables['ANTHROPIC_BASE_URL']}/v1" == variables["OPENAI_BASE_URL"]


async def test_command_gets_only_listed_args_and_its_own_directory(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(
        f"import json, os, runpy\nrequest = runpy.run_path({str(AGENT_FILE)!r})['request_completion']\n"
        "request(os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], 'Go.')\n"
        "args = json.load(open(os.environ['ROLLOUT_TASK_FILE']))['args']\n"
        "print(json.dumps([args, os.listdir(), os.getcwd()]))\nopen('note', 'w')"
    )
    monkeypatch.chdir(tmp_path)
    table = {"command": [sys.executable, "program.py"], "options": {"args": ["topic"]}}
    async with start_service(env={"agent": table | {"rewards": [f"{__name__}:record_output"]}}) as harness:
        await harness.run_group(env="agent", n=2, args={"topic": "sums", "answer": 7})
    first, second = map(json.loads, recorded_outputs[-2:])
    assert first[:2] == second[:2] == [{"topic": "sums"}, []]
    assert first[2] != second[2] and not Path(first[2]).exists()


async def test_service_secrets_are_absent_from_the_variables_of_environments(tmp_path):
    (tmp_path / "variables.py").write_text(
        "import os\nclass Variables:\n    def reset(self):\n"
        "        return ' '.join(name for name, value in os.environ.items() if value.endswith('-test-key'))"
    )
    config = tmp_path / "config.toml"
    config.write_text(
        'env.local = "variables.py:Variables"\nenv.isolated = {target = "variables.py:Variables", isolated = true}'
    )
    variables = os.environ | {"ROLLOUT_API_KEY": "service-test-key", "OPENAI_API_KEY": "judge-test-key"}
    async with ScriptedVllm(load_smollm()) as engine:
        arguments = ["--model", SMOLLM, "--engine", engine.url, "--config", config]
        service_context = start_service_process(tmp_path, *arguments, env=variables)
        process = await asyncio.to_thread(service_context.__enter__)
        try:
            async with AsyncClient(process.url, api_key="service-test-key") as client:
                groups = await client.rollout([{"env": "local"}, {"env": "isolated"}])
        finally:
            service_context.__exit__(None, None, None)
    assert [group.trajectories[0].messages[0]["content"] for group in groups] == ["OPENAI_API_KEY"] * 2


async def test_command_that_writes_no_reward_fails_the_episode():
    settings = AGENT_SETTINGS["command"] | {"options": {"reports_reward": True}}
    async with start_service(env={"agent": settings}) as harness:
        trajectory = await harness.run_episode(env="agent")
    assert trajectory.error.code == "reward"


async def test_command_that_exits_with_ex_tempfail_is_retried():
    async with start_service(env={"agent": AGENT_SETTINGS["command"]}, max_attempts=2) as harness:
        trajectory = await harness.run_episode(env="agent", args={"status": 75})
    assert (trajectory.error.code, trajectory.attempts) == ("environment", 2)


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ({"command": ["python agent.py"]}, "there is no program 'python agent.py'"),
        ({"command": ["true"], "target": "calculator"}, "not both"),
        ({"command": ["true"], "options": {"env": {}}}, "options.env: unknown field"),
    ],
)
async def test_invalid_command_fails_startup(table, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        async with start_service(env={"agent": table}):
            pass


async def test_documented_agent_examples_run(tmp_path, monkeypatch):
    page = "docs/guides/agents.md"
    for block in get_code_blocks(page, "python"):
        (tmp_path / re.match(r"# (\w+\.py)", block)[1]).write_text(block)
    monkeypatch.chdir(tmp_path)
    tables = tomllib.loads(get_code_blocks(page, "toml")[0])["env"] | {"counter": "counter.py:Counter"}
    tables["program"]["command"][0] = sys.executable
    async with start_service(
        make_script(tool_call("count", word="banana", letter="a"), "It has 3."), env=tables
    ) as harness:
        for trajectory in await asyncio.gather(
            *(harness.run_episode(env=name, args={"answer": "3"}) for name in tables)
        ):
            assert_exact_logprobs(trajectory)
            assert (trajectory.reward, len(trajectory.turns), len(trajectory.segments)) == (1, 2, 1)
