"""The `mcp` adapter, against a real MCP server over stdio and HTTP."""

import asyncio
import json
import sys

import psutil
import pytest

from rollout_service.envs import EnvironmentFailure
from rollout_service.envs.adapters.mcp import open_mcp
from rollout_service.errors import SetupError
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.process_state import is_process_running
from tests.support.servers import MCP_SERVER_COMMAND, SERVERS_DIRECTORY, reserve_closed_port, start_server
from tests.support.trajectories import assert_exact_logprobs, get_tool_results
from tests.support.waiting import wait_until

AUTH_HEADERS = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def http_options():
    with start_server(*MCP_SERVER_COMMAND) as server:
        yield {"url": f"{server.url}/mcp", "headers": AUTH_HEADERS}


def make_env_config(rewards=(), **options):
    return {"tools": {"target": "mcp", "options": options, "rewards": list(rewards)}}


def call_prompted_tools(turn):
    """Call each tool that the prompt names, one per turn, and then answer."""
    names = turn.text.partition("Call: ")[2].partition(".")[0].split()
    return make_script(*map(tool_call, names), "Done.")(turn)


def match_target_reward(completions, target, **_):
    return [
        float(completion[-2]["content"] == expected) for completion, expected in zip(completions, target, strict=True)
    ]


async def wait_until_exited(pids):
    return await wait_until(lambda: not any(map(is_process_running, pids)))


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_each_episode_gets_its_own_session_state(transport, http_options):
    options = http_options if transport == "http" else {"command": MCP_SERVER_COMMAND}
    async with start_service(
        call_prompted_tools, env=make_env_config([f"{__name__}:match_target_reward"], **options)
    ) as harness:
        group = await harness.run_group("Call: count count.", env="tools", n=2, args={"target": "2"})
    assert len(group.tools) == 11  # Three pages.
    parameters = {"type": "object", "properties": {"by": {"type": "integer"}}}
    assert group.tools[0]["function"] == {"name": "count", "description": "Does count.", "parameters": parameters}
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
        assert (get_tool_results(trajectory), trajectory.reward) == (["1", "2"], 1)


async def test_tool_errors_and_non_text_content_are_formatted_for_the_model(http_options):
    async with start_service(call_prompted_tools, env=make_env_config(**http_options)) as harness:
        trajectory = await harness.run_episode("Call: fail reject media structured.", env="tools")
    assert get_tool_results(trajectory) == [
        "Error: ToolError: no such file",
        "Error: ToolError: not today",
        "[image not shown: image/png]\nA note.\n[resource not shown: note://b]\n[resource_link not shown: note://c]",
        '{"städte": 2}',
    ]
    assert trajectory.reward is None


async def test_session_keeps_its_state_after_a_tool_timeout(http_options):
    async with start_service(call_prompted_tools, env=make_env_config(**http_options)) as harness:
        trajectory = await harness.run_episode("Call: count hang count.", env="tools", budget={"tool_timeout_s": 1})
    assert [turn.tool_calls[0].error for turn in trajectory.turns[:3]] == [None, "timeout", None]
    assert get_tool_results(trajectory)[2] == "2"


async def test_only_allowed_tools_are_offered_or_run(http_options):
    async with start_service(call_prompted_tools, env=make_env_config(**http_options, tools=["count"])) as harness:
        group = await harness.run_group("Call: fail.", env="tools")
    assert [tool["function"]["name"] for tool in group.tools] == ["count"]
    assert group.trajectories[0].turns[0].tool_calls[0].error == "unknown_tool"


async def test_gateway_error_fails_the_episode_and_replaces_the_shared_session(http_options):
    async with start_service(
        call_prompted_tools, env=make_env_config(**http_options, shared=True), max_attempts=1
    ) as harness:
        shared = await harness.run_group("Call: count.", env="tools", n=3)
        failed = await harness.run_episode("Call: forget count.", env="tools")
        after = await harness.run_episode("Call: count.", env="tools")
    assert sorted(get_tool_results(trajectory) for trajectory in shared.trajectories) == [["1"], ["2"], ["3"]]
    assert failed.error.code == "environment" and "HTTP 502" in failed.error.message
    assert get_tool_results(after) == ["1"]


async def test_server_without_a_handshake_is_supported(http_options):
    async with start_service(
        call_prompted_tools,
        env=make_env_config(url=http_options["url"], headers=AUTH_HEADERS | {"X-No-Handshake": "1"}),
    ) as harness:
        trajectory = await harness.run_episode("Call: structured reject.", env="tools")
    assert get_tool_results(trajectory) == ['{"städte": 2}', "Error: ToolError: not today"]


async def test_http_server_crash_fails_episodes_but_not_the_service():
    with start_server(*MCP_SERVER_COMMAND) as server:
        async with start_service(
            call_prompted_tools, env=make_env_config(url=f"{server.url}/mcp", headers=AUTH_HEADERS), max_attempts=1
        ) as harness:
            crashed = await harness.run_episode("Call: crash.", env="tools")
            later = await harness.run_episode("Call: count.", env="tools")
            assert later.error.code == crashed.error.code == "environment"
            assert (await harness.http.get("/healthz")).status_code == 200


async def test_stdio_server_inherits_no_secrets_and_leaves_no_process_after_a_crash(monkeypatch, tmp_path):
    monkeypatch.setenv("ROLLOUT_ENGINE_API_KEY", "secret")
    monkeypatch.setenv("TOKEN", "given")
    options = {"command": MCP_SERVER_COMMAND, "env": {"KEY": "is ${TOKEN}"}, "cwd": str(tmp_path), "shared": True}
    async with open_mcp(**options) as environment:
        first = environment()
        second = environment()
        await first.reset()
        process = json.loads(await first.call_tool("process", {}))
        assert (process["cwd"], process["env"]["KEY"]) == (str(tmp_path), "is given")
        assert not {"ROLLOUT_ENGINE_API_KEY", "TOKEN"} & process["env"].keys()
        with pytest.raises(EnvironmentFailure, match="Connection closed"):
            await first.call_tool("crash", {})
        assert await wait_until_exited(process["pids"])

        await second.reset()
        assert await second.call_tool("long", {}) == "é" * 600_000 + "end"
        pids = json.loads(await second.call_tool("process", {}))["pids"]
        await first.close()
        await second.close()
    assert await wait_until_exited(pids)


async def test_close_terminates_blocked_and_starting_servers():
    async with open_mcp(command=MCP_SERVER_COMMAND) as environment:
        frozen = environment()
        starting = environment()
        await frozen.reset()
        pids = json.loads(await frozen.call_tool("process", {}))["pids"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(frozen.call_tool("freeze", {}), 0.1)
        before = set(psutil.Process().children())
        reset = asyncio.create_task(starting.reset())
        (new_process,) = await wait_until(lambda: set(psutil.Process().children()) - before)
        reset.cancel()
        await asyncio.gather(frozen.close(), starting.close())
        assert await wait_until_exited([*pids, new_process.pid])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent death signal")
async def test_stdio_server_exits_when_the_service_is_killed():
    code = """
import asyncio, uvloop
from rollout_service.envs.adapters.mcp import open_mcp
uvloop.run(open_mcp(command=["sh", "-c", "echo $$ >&2; exec sleep 60"]).__aenter__())
"""
    service = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stderr=asyncio.subprocess.PIPE)
    try:
        pid = int(await service.stderr.readline())
    finally:
        service.kill()
    assert await wait_until_exited([pid])
    await service.wait()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either command or url"),
        ({"command": "python server.py"}, "options.command: .* list"),
        ({"command": ["true"], "share": True}, "options.share: unknown field"),
        ({"command": ["true"], "headers": AUTH_HEADERS}, "headers requires url"),
        ({"command": ["true"], "env": {"KEY": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE' is not set"),
        ({"url": "server/mcp"}, "must start with http"),
        ({"command": [str(SERVERS_DIRECTORY / "absent")]}, "No such file"),
        ({"command": ["true"]}, "Connection closed"),
    ],
)
async def test_invalid_options_fail_startup(options, message):
    with pytest.raises(SetupError, match=message):
        async with start_service(env=make_env_config(**options)):
            pass


async def test_unusable_server_fails_startup(http_options, monkeypatch):
    async def get_startup_error(**options):
        with pytest.raises(SetupError) as raised:
            async with start_service(env=make_env_config(**options)):
                pass
        return str(raised.value)

    assert "HTTP 401" in await get_startup_error(url=http_options["url"])
    assert "HTTP 404" in await get_startup_error(url=http_options["url"] + "/elsewhere", headers=AUTH_HEADERS)
    assert "has no cont. Its tools are: count" in await get_startup_error(**http_options, tools=["cont"])
    with reserve_closed_port() as url:
        assert "ConnectError" in await get_startup_error(url=url)
    monkeypatch.setattr("rollout_service.envs.adapters.mcp.environment.START_TIMEOUT_S", 0.1)
    assert "did not list its tools" in await get_startup_error(command=["sleep", "60"])
