"""Errors and odd values from user code end in one readable group, and are attributed to their cause."""

import asyncio
import sys
import threading

import numpy as np
import pytest

from rollout_client import AsyncClient
from rollout_service.envs import Feedback
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.trajectories import get_tool_results
from tests.support.waiting import wait_until

CALL_WORK_ONCE = make_script(tool_call("work"), "Done.")


class ExitingError(Exception):
    def __str__(self):
        sys.exit(3)


def raise_exiting_error(self):
    raise ExitingError


async def run_episode(attributes, script=CALL_WORK_ONCE, **task):
    async with start_service(script, {"env": type("Env", (), attributes)}, max_attempts=1) as harness:
        return await harness.run_episode(env="env", **task)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda self: {"n": np.int64(5), "ok": np.bool_(False), "out": b"hi"}, '{"n": 5, "ok": false, "out": "hi"}'),
        (raise_exiting_error, "Error: ExitingError: <str() of the exception failed>"),
    ],
)
async def test_odd_tool_result_becomes_text(work, expected):
    assert get_tool_results(await run_episode({"work": work})) == [expected]


async def test_exit_in_the_str_of_a_tool_result_fails_the_trajectory():
    assert "cannot be converted to text" in (await run_episode({"work": lambda self: ExitingError()})).error.message


@pytest.mark.parametrize("image", [b"\x89PNG\r\n\x1a\n", [{"type": "image", "data": "AAAA"}]])
async def test_image_result_fails_the_trajectory(image):
    assert "returned an image" in (await run_episode({"work": lambda self: image})).error.message


async def test_non_boolean_inline_gives_a_readable_group():
    feedback = iter([Feedback("More.", inline=0), None])
    trajectory = await run_episode({"respond": lambda self, message: next(feedback)}, make_script("Done."))
    assert trajectory.turns[0].continued is False


async def test_attribute_error_in_is_done_is_an_environment_error():
    trajectory = await run_episode({"work": lambda self: "", "is_done": property(lambda self: self.missing)})
    assert "is_done raised AttributeError" in trajectory.error.message


@pytest.mark.parametrize("function", [lambda **_: {0: 0.5}, lambda **_: (sys.exit(1) for _ in "a")])
async def test_reward_dict_or_exiting_generator_fails_the_trajectory(function):
    assert (await run_episode({"reward_funcs": [function]}, make_script("Done."))).error.code == "reward"


async def test_stuck_tool_call_ends_the_episode_with_a_score():
    release = threading.Event()
    attributes = {"work": lambda self: release.wait(60), "get_reward": lambda self: release.set() or -1}
    trajectory = await run_episode(attributes, budget={"tool_timeout_s": 1})
    assert (trajectory.status, trajectory.reward, trajectory.turns[0].tool_calls[0].error) == ("ok", -1, "timeout")


async def test_only_the_first_traceback_of_a_tool_is_logged(caplog):
    await run_episode({"work": lambda self: 1 / 0}, n=3)
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ZeroDivisionError]


async def test_failed_scoring_is_retried_without_sampling_again():
    turns = []
    divisors = iter([0, 2])
    graded = type("Graded", (), {"reward_funcs": [lambda **_: [1 / next(divisors)]]})
    async with start_service(lambda turn: turns.append(turn) or "Done.", {"graded": graded}) as harness:
        assert ((await harness.run_episode(env="graded")).reward, len(turns)) == (0.5, 1)


async def test_episodes_count_toward_max_episodes_while_they_are_scored():
    started = asyncio.Event()
    release = asyncio.Event()

    async def judge(**_):
        started.set()
        await release.wait()
        return [1, 1]

    async with start_service(envs={"graded": type("Graded", (), {"reward_funcs": [judge]})}) as harness:
        group = asyncio.create_task(harness.run_group(env="graded", n=2))
        await wait_until(started.is_set)
        assert harness.episode_count == 2
        release.set()
        assert (await group).status == "ok"


MATH_VERIFY_ENVIRONMENT = """
def grade(completion):
    try:
        from math_verify import parse, verify

        return float(verify(parse("1/2"), parse(completion)))
    except Exception:
        return 0.0

def accuracy(completions, environments, **_):
    return [environment.scale * grade(completion) for environment, completion in zip(environments, completions)]

class WithFunction:
    reward_funcs = [accuracy]

    def reset(self):
        self.scale = 3

class WithHook:
    def get_reward(self):
        return grade("0.5")
"""


async def test_math_verify_inside_try_never_scores_a_correct_answer_as_wrong(tmp_path):
    path = tmp_path / "maths.py"
    path.write_text(MATH_VERIFY_ENVIRONMENT)
    environments = {"function": f"{path}:WithFunction", "hook": f"{path}:WithHook"}
    async with start_service(make_script("0.5"), env=environments, max_attempts=1) as harness:
        assert [(await harness.run_episode(env="function")).reward for _ in range(2)] == [3, 3]
        trajectory = await harness.run_episode(env="hook")
    assert trajectory.status == "failed" and "requires isolated = true" in trajectory.error.message


async def test_episodes_that_wait_for_an_instance_do_not_hold_up_another_run():
    release = asyncio.Event()

    class Limited:
        max_instances = 2

        async def reset(self):
            await release.wait()

    async with start_service(envs={"limited": Limited}, max_episodes=8) as harness:
        limited_groups = asyncio.create_task(harness.client.rollout([{"prompt": "Go.", "env": "limited", "n": 2}] * 20))
        await wait_until(lambda: harness.episode_count == 8)
        async with AsyncClient(harness.service.url, "other") as other_client:
            other_groups = await other_client.rollout([{"prompt": "Go.", "n": 2}] * 10)
        assert harness.episode_count == 8
        release.set()
        assert [group.status for group in other_groups + await limited_groups] == ["ok"] * 30
