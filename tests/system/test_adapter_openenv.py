"""The `openenv` adapter, against real OpenEnv servers that run in a separate virtual environment."""

import asyncio

import pytest

from rollout_service.errors import SetupError
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.programs import skip_if_missing
from tests.support.servers import OPENENV_PYTHON, SERVERS_DIRECTORY, reserve_closed_port, start_server
from tests.support.trajectories import assert_exact_logprobs, get_tool_results


@pytest.fixture(scope="module")
def server_command():
    if not OPENENV_PYTHON.exists():
        skip_if_missing("openenv, in .venv-openenv,")
    return OPENENV_PYTHON, SERVERS_DIRECTORY / "openenv_games.py"


@pytest.fixture(scope="module")
def url(server_command):
    with start_server(*server_command) as server:
        yield server.url


def make_env_config(url, max_instances=None, **options):
    return {"game": {"target": "openenv", "max_instances": max_instances, "options": {"url": url, **options}}}


def make_guess_call(number, **arguments):
    return tool_call("step", number=number, **arguments)


async def test_tool_calls_are_rewarded_steps_until_done(url):
    async with start_service(
        make_script(make_guess_call(1), make_guess_call(42)), env=make_env_config(f"{url}/guess/", max_instances=4)
    ) as harness:
        group = await harness.run_group(env="game", args={"secret": 42}, n=4)
    (step,) = (tool["function"] for tool in group.tools)
    assert (step["description"], [*step["parameters"]["properties"]]) == (
        "Guess the number.",
        ["number", "email", "fault"],
    )
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
        assert trajectory.messages[0]["content"] == 'Go.\n\n{"hint": "Guess it.", "attempts": 0}'
        assert get_tool_results(trajectory) == [
            '{"hint": "Wrong.", "attempts": 1}',
            '{"hint": "Right.", "attempts": 2}',
        ]
        assert [turn.reward for turn in trajectory.turns] == [-0.25, 1]
        assert (trajectory.stop_reason, trajectory.reward) == ("done", 0.75)


async def test_selected_field_is_the_prompt_of_a_zero_reward_episode(url):
    async with start_service(env=make_env_config(f"{url}/guess", observation=["hint"])) as harness:
        trajectory = await harness.run_episode(None, env="game")
    assert (trajectory.messages[0]["content"], trajectory.reward) == ("Guess it.", 0)


async def test_invalid_action_is_a_tool_error_but_invalid_reset_fails_the_episode(url):
    script = make_script(
        make_guess_call("one"),
        make_guess_call(1, email="nobody"),
        make_guess_call(1, fault="raise"),
        make_guess_call(7),
    )
    async with start_service(script, env=make_env_config(f"{url}/guess"), max_attempts=1) as harness:
        trajectory = await harness.run_episode(env="game")
        failed = await harness.run_episode(env="game", args={"secret": "seven"})
    assert [turn.tool_calls[0].error for turn in trajectory.turns] == ["bad_arguments", "raised", "raised", None]
    assert "email: value is not a valid email" in get_tool_results(trajectory)[1]
    assert "an illegal move" in get_tool_results(trajectory)[2]
    assert failed.error.code == "environment" and "'seven'" in failed.error.message


@pytest.mark.parametrize("path", ["basket", "subclass"])
async def test_mcp_style_tools_keep_state_and_report_rewards_and_done(url, path):
    script = make_script(*(tool_call("put", item=item) for item in ("egg", "anvil", "fig")))
    async with start_service(script, env=make_env_config(f"{url}/{path}", max_instances=2)) as harness:
        group = await harness.run_group(env="game", n=2)
    (put,) = (tool["function"] for tool in group.tools)
    assert (put["description"], put["parameters"]["required"]) == ("Put an item in the basket.", ["item"])
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
        egg, anvil, fig = get_tool_results(trajectory)
        assert (egg, fig) == ("egg", "egg, fig") and anvil.startswith("Error: ") and "too heavy" in anvil
        assert ([turn.reward for turn in trajectory.turns], trajectory.stop_reason) == ([0.5, -1, 0.5], "done")


@pytest.mark.parametrize(("max_instances", "warning_count"), [(None, 0), (4, 1)])
async def test_waiting_for_server_capacity_uses_no_attempt(url, caplog, max_instances, warning_count):
    async with start_service(
        make_script(make_guess_call(7)), env=make_env_config(f"{url}/single", max_instances), max_attempts=1
    ) as harness:
        group = await harness.run_group(env="game", n=4)
    assert [trajectory.reward for trajectory in group.trajectories] == [1] * 4
    assert caplog.text.count("keep max_instances within its capacity") == warning_count


async def test_session_answers_pings_during_a_long_turn(url):
    async def respond_slowly(_):
        await asyncio.sleep(2)
        return make_guess_call(7)

    async with start_service(respond_slowly, env=make_env_config(f"{url}/guess"), max_attempts=1) as harness:
        assert (await harness.run_episode(env="game")).reward == 1


async def test_step_timeout_fails_the_attempt(url):
    async with start_service(
        make_script(make_guess_call(7, fault="hang")), env=make_env_config(f"{url}/guess"), max_attempts=1
    ) as harness:
        trajectory = await harness.run_episode(env="game", budget={"tool_timeout_s": 1})
    assert trajectory.error.code == "environment" and "cannot stop" in trajectory.error.message


async def test_server_crash_fails_the_episode(server_command):
    with start_server(*server_command) as server:
        async with start_service(
            make_script(make_guess_call(7, fault="crash")), env=make_env_config(f"{server.url}/guess"), max_attempts=1
        ) as harness:
            crashed = await harness.run_episode(env="game")
            server.wait()
            later = await harness.run_episode(env="game")
    assert (crashed.reward, crashed.error.message) == (None, "the OpenEnv server closed the connection")
    assert "cannot reach" in later.error.message


async def test_unusable_server_fails_startup(url):
    async def get_startup_error(url, **options):
        with pytest.raises(SetupError) as raised:
            async with start_service(env=make_env_config(url, **options)):
                pass
        return str(raised.value)

    assert "HTTP 404" in await get_startup_error(f"{url}/elsewhere")
    assert "no field hnt. Fields: attempts, hint, metadata" in await get_startup_error(
        f"{url}/guess", observation=["hnt"]
    )
    assert "has no take. Its tools are: put" in await get_startup_error(f"{url}/basket", tools=["take"])
    with reserve_closed_port() as closed_url:
        assert "cannot reach" in await get_startup_error(closed_url)
