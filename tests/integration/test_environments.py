"""Environment classes in a running service: loading, hooks, tools, rewards, timeouts and instance limits."""

import asyncio
import dataclasses
import sqlite3
import sys
import threading
import time

import numpy as np
import pydantic
import pytest

from rollout_client import ServiceError
from rollout_service.envs import EnvironmentFailure, Feedback
from rollout_service.errors import SetupError
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.models import decode_ids
from tests.support.trajectories import assert_exact_logprobs, get_tool_results
from tests.support.waiting import wait_until

CALL_WORK_ONCE = make_script(tool_call("work"), "Done.")


async def test_file_target_loads_a_class_a_function_list_or_a_reward_function(tmp_path):
    (tmp_path / "beside_the_file.py").write_text("FACTOR = 2")
    path = tmp_path / "mine.py"
    path.write_text(
        "from beside_the_file import FACTOR\n"
        "def work(): return 21 * FACTOR\n"
        "TOOLS = [work]\n"
        "class Named:\n"
        "    def __init__(self, word): self.word = word\n"
        "    def work(self): return self.word\n"
        "def short(completions, **_): return [len(completion) for completion in completions]\n"
    )
    env = {
        "functions": f"{path}:TOOLS",
        "named": {"target": f"{path}:Named", "options": {"word": "hello"}},
        "graded": {"rewards": [{"function": f"{path}:short", "weight": -0.5}]},
    }
    async with start_service(CALL_WORK_ONCE, env=env) as harness:
        assert [get_tool_results(await harness.run_episode(env=name)) for name in ("functions", "named")] == [
            ["42"],
            ["hello"],
        ]
        assert (await harness.run_episode(env="graded")).reward == -0.5 * len(tool_call("work"))


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [
        ("nowhere.py:Thing", "cannot load"),
        ("json:nothing", "cannot load"),
        ("json", "FILE.py:Name"),
        ("json:dumps", "neither"),
    ],
)
async def test_invalid_target_fails_startup(target, expected_message):
    with pytest.raises(SetupError, match=f"environment 'mine': .*{expected_message}"):
        async with start_service(env={"mine": target}):
            pass


async def test_each_attempt_gets_a_copy_of_the_args_and_its_own_observation():
    rooms = iter(range(100))
    closed = []

    class Rooms:
        async def reset(self, bag):
            bag.append("key")
            self.room = next(rooms)
            self.bag = bag
            return f"You are in room {self.room}."

        async def work(self):
            if self.room < 4:
                raise EnvironmentFailure("the backend is unavailable")
            return self.bag

        async def close(self):
            closed.append(self.room)

    async with start_service(CALL_WORK_ONCE, {"rooms": Rooms}) as harness:
        group = await harness.run_group("Look.", env="rooms", args={"bag": []}, n=4)
    assert sorted(t.messages[0]["content"] for t in group.trajectories) == [
        f"Look.\n\nYou are in room {n}." for n in range(4, 8)
    ]
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
        assert (trajectory.attempts, len(trajectory.turns), get_tool_results(trajectory)) == (2, 2, ['["key"]'])
        assert decode_ids(trajectory.segments[0].token_ids).count("You are in room") == 1
    assert sorted(closed) == list(range(8))


async def test_args_are_converted_to_the_annotated_types_of_reset():
    class Typed:
        def reset(self, answer: str, secret: int, other, odd: list):
            return repr([answer, secret, other, odd])

    async with start_service(envs={"typed": Typed}) as harness:
        trajectory = await harness.run_episode(
            None, env="typed", args={"answer": 84, "secret": "7", "other": "7", "odd": "x"}
        )
    assert trajectory.messages[0]["content"] == "['84', 7, '7', 'x']"


async def test_task_for_unconfigured_installed_environment_is_rejected_with_the_reason():
    async with start_service() as harness:
        with pytest.raises(ServiceError, match=r"not registered.*\[env.search\] table"):
            await harness.run_episode(env="search")


async def test_reset_may_supply_or_replace_the_prompt():
    class Supplies:
        def reset(self, text=None):
            return text

    class Replaces:
        preamble = ({"role": "system", "content": "Ours."},)

        def reset(self, prompt):
            return [prompt[0], {"role": "user", "content": prompt[1]["content"].upper()}]

    async with start_service(envs={"supplies": Supplies, "replaces": Replaces}) as harness:
        supplied = await harness.run_episode(None, env="supplies", args={"text": "Hi."})
        empty = await harness.run_episode(None, env="supplies")
        replaced = await harness.run_episode(
            [{"role": "system", "content": "Yours."}, {"role": "user", "content": "hi"}], env="replaces"
        )
    assert (supplied.messages[0], empty.error.code) == ({"role": "user", "content": "Hi."}, "no_prompt")
    assert [message["content"] for message in replaced.messages[:2]] == ["Yours.\n\nOurs.", "HI"]


def make_scored_environment(*rewards):
    values = iter(rewards)

    class Scored:
        async def reset(self):
            self.value = next(values)

        def get_reward(self):
            if isinstance(self.value, Exception):
                raise self.value
            return self.value

    return Scored


async def test_invalid_reward_fails_the_episode_and_is_excluded_from_advantages():
    invalid_rewards = [None, ValueError("no gold"), float("nan"), float("inf"), "1", {"part": None}]
    async with start_service(
        envs={"scored": make_scored_environment(-1, np.float32(-3), np.True_, *invalid_rewards)}
    ) as harness:
        group = await harness.run_group(env="scored", n=9)
    assert group.status == "ok"
    assert [(t.reward, t.advantage) for t in group.trajectories[:3]] == [(-1, 0), (-3, -2), (1, 2)]
    assert {
        (t.status, t.error.code, t.reward, t.advantage, t.attempts, len(t.segments)) for t in group.trajectories[3:]
    } == {("failed", "reward", None, None, 1, 0)}
    assert "ValueError: no gold" in group.trajectories[4].error.message


@pytest.mark.parametrize(
    ("rewards", "advantages"),
    [((1, 2, 3), [-1, 0, 1]), ((0, 0, 6), [-0.57735, -0.57735, 1.1547]), ((0.1,) * 3, [0] * 3), ((5,), [0])],
)
async def test_divide_by_std_normalizes_advantages(rewards, advantages):
    async with start_service(envs={"scored": make_scored_environment(*rewards)}, divide_by_std=True) as harness:
        group = await harness.run_group(env="scored", n=len(rewards))
    assert [trajectory.advantage for trajectory in group.trajectories] == pytest.approx(advantages, rel=1e-5, abs=0)


async def test_failing_environment_is_retried_up_to_max_attempts():
    resets = []

    class Broken:
        def reset(self):
            resets.append(self)
            raise ConnectionError("the sandbox is down")

    async with start_service(envs={"broken": Broken}, max_attempts=2) as harness:
        group = await harness.run_group(env="broken", n=2)
    assert (group.status, group.error.code, len(set(resets))) == ("failed", "environment", 4)
    assert [t.attempts for t in group.trajectories] == [2, 2] and "the sandbox is down" in group.error.message


def make_raising_tool(error):
    def work(self):
        raise error

    return work


async def call_sys_exit(self):
    sys.exit(3)


async def raise_cancelled_error(self):
    raise asyncio.CancelledError


async def sleep_past_timeout(self):
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("work", "error", "text"),
    [
        (make_raising_tool(KeyError("x")), "raised", "Error: KeyError: 'x'"),
        (make_raising_tool(TimeoutError("slow")), "raised", "Error: TimeoutError: slow"),
        (make_raising_tool(StopIteration()), "raised", "Error: RuntimeError: StopIteration"),
        (make_raising_tool(SystemExit(3)), "raised", "Error: RuntimeError: SystemExit: 3"),
        (call_sys_exit, "raised", "Error: RuntimeError: SystemExit: 3"),
        (raise_cancelled_error, "raised", "Error: RuntimeError: CancelledError"),
        (sleep_past_timeout, "timeout", "Error: work did not finish within 0.5 s"),
        (lambda self: None, None, ""),
        (lambda self: b"caf\xe9", None, "caf\ufffd"),
        (lambda self: "\ud800!", None, "?!"),
        (lambda self: {"é": [1, None]}, None, '{"é": [1, null]}'),
        (lambda self: pydantic.create_model("Point", x=(int, 1))(), None, '{"x": 1}'),
        (lambda self: dataclasses.make_dataclass("Point", ["x"])(1), None, '{"x": 1}'),
        (lambda self: [{"type": "text", "text": "a"}] * 2, None, "a\na"),
        (lambda self: asyncio.sleep(0, "awaited"), None, "awaited"),
    ],
)
async def test_tool_return_value_or_exception_becomes_the_tool_result(work, error, text):
    async with start_service(CALL_WORK_ONCE, {"tool": type("Tool", (), {"work": work})}) as harness:
        trajectory = await harness.run_episode(env="tool", budget={"tool_timeout_s": 0.5})
    assert_exact_logprobs(trajectory)
    assert (trajectory.turns[0].tool_calls[0].error, get_tool_results(trajectory), trajectory.attempts) == (
        error,
        [text],
        1,
    )


async def test_max_stuck_calls_rejects_episodes_until_the_stuck_calls_return():
    release = threading.Event()
    events = []

    class Stuck:
        def reset(self):
            release.wait(60)
            events.append("returned")

        def close(self):
            events.append("closed")

    async with start_service(CALL_WORK_ONCE, {"stuck": Stuck}, max_stuck_calls=2) as harness:
        trajectory = await harness.run_episode(env="stuck", budget={"tool_timeout_s": 0.3})
        assert (trajectory.error.code, trajectory.attempts, events) == ("environment", 3, [])
        assert "2 calls exceeded tool_timeout_s and are still running (max_stuck_calls=2)" in trajectory.error.message
        release.set()
        await wait_until(lambda: events.count("closed") == 2)
        assert events[0] == "returned" and (await harness.run_episode(env="stuck")).status == "ok"


@pytest.mark.parametrize("phase", ["__init__", "reset", "work", "get_reward"])
@pytest.mark.parametrize("close", ["raises", "hangs"])
async def test_cancellation_closes_the_instance_once_after_the_running_call(phase, close):
    release = threading.Event()
    events = []

    def make_method(name):
        def run(self):
            if name == phase:
                events.append("entered")
                release.wait(60)
                events.append("left")
            return 1 if name == "get_reward" else None

        return run

    async def failing_close(self):
        events.append("closed")
        await asyncio.sleep(60 * (close == "hangs"))
        raise OSError("cannot close")

    methods = {name: make_method(name) for name in ("__init__", "reset", "work", "get_reward")}
    async with start_service(
        CALL_WORK_ONCE, {"slow": type("Slow", (), methods | {"close": failing_close})}, close_timeout_s=0.2
    ) as harness:
        await harness.client.submit([{"prompt": "Go.", "env": "slow"}])
        await wait_until(lambda: events)
        await harness.client.cancel()
        await asyncio.sleep(0.05)
        release.set()
        await wait_until(lambda: "closed" in events and not harness.episode_count)
        assert events == ["entered", "left", "closed"]
        assert (await harness.client.pull(after=0)).groups[0].status == "cancelled"
        assert (await harness.run_episode(env="slow")).reward == 1  # A failing close keeps the episode's reward.


async def test_each_of_500_concurrent_instances_has_its_own_thread():
    barrier = threading.Barrier(500, timeout=60)

    class Blocking:
        def __init__(self):
            self._database = sqlite3.connect(":memory:")  # Raises if another thread uses it.

        def work(self):
            barrier.wait()
            return self._database.execute("SELECT 7").fetchone()[0]

        def close(self):
            self._database.close()

    async with start_service(CALL_WORK_ONCE, {"blocking": Blocking}) as harness:
        group = await harness.run_group(env="blocking", n=500)
    assert {text for trajectory in group.trajectories for text in get_tool_results(trajectory)} == {"7"}


async def test_waiting_for_max_instances_does_not_count_toward_the_timeout():
    live_instances = set()
    live_counts = []

    class Limited:
        max_instances = 2

        def __init__(self):
            live_instances.add(self)
            live_counts.append(len(live_instances))

        def work(self):
            time.sleep(0.2)

        def close(self):
            time.sleep(0.02)
            live_instances.remove(self)

    async with start_service(CALL_WORK_ONCE, {"limited": Limited}) as harness:
        await harness.client.submit([{"prompt": "Go.", "env": "limited", "n": 8}])
        await wait_until(lambda: live_instances)
        await harness.client.cancel()
        group = await harness.run_group(env="limited", n=24, budget={"timeout_s": 2})
    assert ({trajectory.status for trajectory in group.trajectories}, max(live_counts)) == ({"ok"}, 2)


async def test_slow_reset_does_not_block_other_episodes():
    release = threading.Event()

    class Slow:
        def reset(self, slow):
            assert not slow or release.wait(60)

    async with start_service(envs={"slow": Slow}) as harness:
        await harness.client.submit([{"id": "slow", "prompt": "Go.", "env": "slow", "args": {"slow": True}}])
        assert (await harness.run_episode(env="slow", args={"slow": False})).status == "ok"
        assert (await harness.client.task("slow")).state == "running"
        release.set()


async def test_trl_environment_and_reward_functions_work_unchanged():
    received = {}

    class Increment:
        def reset(self, **kwargs) -> str | None:
            self.counter = 0
            return None

        def increment(self, step: int) -> int:
            """Increment the counter.

            Args:
                step: The amount to add.

            Returns:
                The new value.
            """
            self.counter += step
            return self.counter

    def reached(environments, target, **kwargs):
        received.update(kwargs)
        return [float(env.counter == expected) for env, expected in zip(environments, target, strict=True)]

    async def rank(completions, **kwargs):
        return [None, 10]

    Increment.reward_funcs = [reached, rank]
    Increment.reward_weights = [2, 0.1]
    prompt = [{"role": "user", "content": "Count to 3."}]
    async with start_service(make_script(tool_call("increment", step=3), "Done."), {"increment": Increment}) as harness:
        group = await harness.run_group(prompt, env="increment", args={"target": 3, "level": "easy"}, n=2)
    first, second = group.trajectories
    assert (first.reward_parts, second.reward_parts) == ({"reached": 2}, {"reached": 2, "rank": 1})
    assert (first.reward, first.advantage, second.reward) == (2, -0.5, 3)
    assert (received["prompts"], received["level"]) == ([prompt] * 2, ["easy"] * 2)
    assert received["completions"][0][0]["tool_calls"][0]["function"]["arguments"] == {"step": 3}
    assert received["completions"][0][1:] == first.messages[2:]
    assert received["completion_ids"][0] == first.segments[0].token_ids[first.segments[0].prompt_length :].tolist()


async def test_reward_functions_get_unparsed_completions_in_the_format_of_the_prompt():
    received = []

    class Plain:
        reward_funcs = (lambda prompts, completions, **_: received.append((prompts[0], completions[0])) or [1],)

    completion = "<think>\nHm.\n</think>\n\n4"
    async with start_service(make_script(completion), {"plain": Plain}) as harness:
        await harness.run_episode("2 + 2?", env="plain", args={"answer": 4})
        messages = [{"role": "user", "content": "2 + 2?"}]
        await harness.run_episode(messages, env="plain")
    assert received == [("2 + 2?", completion), (messages, [{"role": "assistant", "content": completion}])]


@pytest.mark.parametrize(
    ("function", "failed"),
    [
        (lambda **_: [1, None], [False, True]),
        (lambda **_: [float("nan"), 1], [True, False]),
        (lambda **_: [1], [True, True]),
        (lambda **_: 1 / 0, [True, True]),
    ],
)
async def test_invalid_reward_function_result_fails_the_episode(function, failed):
    async with start_service(envs={"graded": type("Graded", (), {"reward_funcs": [function]})}) as harness:
        group = await harness.run_group(env="graded", n=2)
    assert [(t.error and t.error.code, t.reward) for t in group.trajectories] == [
        ("reward", None) if is_failed else (None, 1) for is_failed in failed
    ]


async def test_tool_feedback_adds_a_turn_reward():
    class TurnReward:
        def work(self):
            return Feedback("Paid.", reward=0.5)

    async with start_service(make_script(tool_call("work") * 2, "Done."), {"turn_reward": TurnReward}) as harness:
        trajectory = await harness.run_episode(env="turn_reward")
    assert ([turn.reward for turn in trajectory.turns], trajectory.reward) == ([1, None], 1)


async def test_task_with_args_that_reset_does_not_accept_is_rejected():
    async with start_service(envs={"empty": type("Empty", (), {})}) as harness:
        with pytest.raises(ServiceError, match="args: they do not match reset"):
            await harness.run_episode(env="empty", args={"typo": 1})


@pytest.mark.parametrize(
    ("completion", "reward"),
    [("It is 1,200.", 1), ("1300-100 = 1200.0", 1), ("-1200", 0), ("12000", 0), ("No.", 0), (".1200", 0), ("−1200", 0)],
)
async def test_calculator_reward_uses_the_last_number(completion, reward):
    async with start_service(make_script(completion)) as harness:
        assert (await harness.run_episode(env="calculator", args={"answer": "1200"})).reward == reward


async def test_calculator_reward_requires_an_exact_and_untruncated_answer():
    async with start_service(make_script(f"{10**20} " * 3), max_attempts=1) as harness:
        trajectories = [
            await harness.run_episode(env="calculator", args={"answer": a})
            for a in (str(10**20), str(10**20 + 1), "nan")
        ]
        truncated = await harness.run_episode(env="calculator", args={"answer": 1}, budget={"max_turn_tokens": 1})
    assert [trajectory.reward for trajectory in (*trajectories, truncated)] == [1, 0, None, 0]


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("reward_funcs", [len], "failed"),
        ("reward_weights", [2], "failed"),
        ("tools", [len], "failed"),
        ("tools", ["hammer"], "ok"),
    ],
)
async def test_class_level_attribute_set_on_the_instance_fails_the_episode(name, value, status):
    class InstanceAttribute:
        reward_funcs = (lambda **_: [1],)

        def __init__(self):
            setattr(self, name, value)

    async with start_service(envs={"own": InstanceAttribute}) as harness:
        trajectory = await harness.run_episode(env="own")
    assert trajectory.status == status
    assert status == "ok" or name in trajectory.error.message


async def test_module_shadowed_by_another_environment_fails_startup(tmp_path):
    for name in "ab":
        directory = tmp_path / name
        directory.mkdir()
        (directory / "twin_utils.py").write_text(f"NAME = {name!r}")
        (directory / "env.py").write_text("from twin_utils import NAME\nclass Env: ...")
    with pytest.raises(SetupError, match=r"environment 'b': .*imports twin_utils, which resolves to .*a/twin_utils"):
        async with start_service(env={name: f"{tmp_path}/{name}/env.py:Env" for name in "ab"}):
            pass


async def test_episodes_wait_for_a_stuck_instance_slot_until_the_stuck_call_timeout(monkeypatch):
    release = threading.Event()

    class Single:
        max_instances = 1

        def reset(self):
            release.wait(60)

    async with start_service(CALL_WORK_ONCE, {"single": Single}) as harness:
        with monkeypatch.context() as patch:
            patch.setattr("rollout_service.envs.limiter.STUCK_CALL_TIMEOUT_S", 0)
            stuck = await harness.run_episode(env="single", budget={"tool_timeout_s": 0.2})
        assert (
            stuck.error.message.startswith("reset exceeded its timeout")
            and "rejects new episodes" in stuck.error.message
        )
        asyncio.get_running_loop().call_later(1.5, release.set)
        assert (await harness.run_episode(env="single")).status == "ok"


async def test_guess_episode_ends_on_the_correct_number():
    def script(turn):
        return tool_call("guess", number=9 if "between 6 and 20" in turn.text else 5)

    async with start_service(script) as harness:
        trajectory = await harness.run_episode(None, env="guess", args={"secret": 9, "high": 20})
    assert (trajectory.stop_reason, trajectory.reward, len(trajectory.turns)) == ("done", 1, 2)
