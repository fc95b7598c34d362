"""Isolated environments, and faulty environments at scale."""

import asyncio
import collections
import threading

import psutil
import pytest

from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.process_state import is_process_running
from tests.support.trajectories import assert_exact_logprobs, get_tool_results
from tests.support.waiting import wait_until

TARGET = "tests.support.faulty_environments:FaultyEnvironment"
ENV_SETTINGS = {"plain": TARGET, "isolated": {"target": TARGET, "isolated": True}}
CALL_WORK_TWICE = make_script(tool_call("work"), tool_call("work"), "Done.")


@pytest.fixture
def make_task(tmp_path):
    """Return a function that builds a task for `FaultyEnvironment`."""

    def build_task(behavior, env="isolated", timeout_s=60, **fields):
        budget = {"tool_timeout_s": timeout_s, "max_tool_output_tokens": 100}
        return {
            "prompt": "Go.",
            "env": env,
            "args": {"behavior": behavior, "event_log": str(tmp_path / "event_log")},
            "budget": budget,
        } | fields

    return build_task


async def test_busy_loop_is_interrupted_and_the_instance_stays_usable(make_task):
    async with start_service(CALL_WORK_TWICE, env=ENV_SETTINGS) as harness:
        trajectory = await harness.run_episode(**make_task("spin", timeout_s=1))
    assert (get_tool_results(trajectory), trajectory.attempts) == (
        ["Error: work did not finish within 1 s", "call 2"],
        1,
    )


async def test_signal_handlers_work_only_in_isolated_instances(make_task):
    async with start_service(env=ENV_SETTINGS) as harness:
        isolated = await harness.run_episode(**make_task("alarm"))
        plain = await harness.run_episode(**make_task("alarm", "plain"))
    assert (isolated.reward, plain.reward) == (1, None)
    assert "requires isolated = true" in plain.error.message


async def test_isolated_reward_functions_run_on_snapshots_with_a_timeout(make_task):
    env = {
        name: ENV_SETTINGS["isolated"] | {"rewards": [f"tests.support.faulty_environments:{name}"]}
        for name in ("call_count_reward", "infinite_loop_reward")
    }
    async with start_service(CALL_WORK_TWICE, env=env) as harness:
        counted, stuck = await harness.client.rollout(
            [make_task("", "call_count_reward"), make_task("", "infinite_loop_reward", timeout_s=1.5)]
        )
    assert counted.trajectories[0].reward == 1 + 2
    assert (stuck.error.code, "infinite_loop_reward did not finish" in stuck.error.message) == ("reward", True)


async def test_isolated_instances_have_independent_random_state(make_task):
    async with start_service(CALL_WORK_TWICE, env=ENV_SETTINGS) as harness:
        group = await harness.run_group(**make_task("random", n=4))
    numbers = {number for trajectory in group.trajectories for number in get_tool_results(trajectory)[0].split()}
    assert len(numbers) == 4 * 3


async def test_children_of_an_isolated_instance_end_with_it(make_task):
    async with start_service(CALL_WORK_TWICE, env=ENV_SETTINGS) as harness:
        child_pids = [int(pid) for pid in get_tool_results(await harness.run_episode(**make_task("spawn")))]
        assert len(child_pids) == 2
        await wait_until(lambda: not any(map(is_process_running, child_pids)))


async def test_unpicklable_tool_result_is_converted_to_text(make_task):
    async with start_service(CALL_WORK_TWICE, env=ENV_SETTINGS) as harness:
        trajectory = await harness.run_episode(**make_task("unpicklable"))
    assert get_tool_results(trajectory)[0].startswith("<generator")


async def test_snapshot_has_properties_and_raises_for_an_unpicklable_attribute():
    env = {
        "unpicklable": {
            "target": "tests.support.faulty_environments:UnpicklableState",
            "isolated": True,
            "rewards": ["tests.support.faulty_environments:read_attribute_reward"],
        }
    }
    async with start_service(env=env) as harness:
        trajectories = [
            await harness.run_episode(env="unpicklable", args={"attribute": name})
            for name in ("score", "absent", "numbers")
        ]
    assert [trajectory.reward for trajectory in trajectories] == [3, 0, None]
    assert "cannot be pickled" in trajectories[2].error.message


async def test_fork_server_kills_children_of_busy_instances_when_disconnected(make_task, tmp_path):
    async with start_service(CALL_WORK_TWICE, env=ENV_SETTINGS, max_attempts=1) as harness:
        await harness.client.submit([make_task("spawn and hang")])
        event_log = tmp_path / "event_log"
        await wait_until(lambda: event_log.exists() and event_log.read_text().count("\n") == 2)
        child_pid = int(event_log.read_text().splitlines()[1].split()[0])
        assert is_process_running(child_pid)
        harness.service.environments["isolated"].fork_server._control.close()
        await wait_until(lambda: not is_process_running(child_pid))


async def test_dead_fork_server_is_restarted(make_task):
    async with start_service(CALL_WORK_TWICE, env=ENV_SETTINGS) as harness:
        await harness.run_episode(**make_task(""))
        psutil.Process(harness.service.environments["isolated"].fork_server._process.pid).kill()
        assert (await harness.run_episode(**make_task(""))).status == "ok"


async def test_faults_among_1000_episodes_affect_no_other_episode_and_leak_nothing(make_task, tmp_path):
    def count_resources():
        process = psutil.Process()
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("env-")]
        return len(process.children(recursive=True)), process.num_fds(), len(asyncio.all_tasks()), len(threads)

    recoverable_behaviors = ["sleep", "raise", "bytes", "none", "bad close"]
    tasks = [make_task(behavior, env, n=8) for behavior in recoverable_behaviors for env in ENV_SETTINGS]
    tasks += [make_task("huge", env, n=2) for env in ENV_SETTINGS]
    tasks += [make_task("hang", env, timeout_s=4, n=4) for env in ENV_SETTINGS] + [make_task("spin", timeout_s=4)]
    fatal_tasks = [make_task("exit", n=4), make_task("fail", n=2), make_task("spin with signals blocked", timeout_s=4)]
    tasks += [make_task("", "isolated", n=50), *[make_task("", "plain", n=50)] * 17]
    assert sum(t.get("n", 1) for t in tasks + fatal_tasks) == 1000

    async with start_service(env=ENV_SETTINGS) as harness:  # Libraries open some descriptors on first use.
        await harness.run_episode(**make_task(""))
    before = count_resources()
    async with start_service(make_script(tool_call("work"), "Done."), env=ENV_SETTINGS, max_attempts=2) as harness:
        groups = await harness.client.rollout(fatal_tasks + tasks)
        # Only the fork server and its subreaper remain.
        await wait_until(lambda: count_resources()[0] == before[0] + 2 and count_resources()[3] == 0)
    await wait_until(lambda: count_resources() == before)

    for group in groups[: len(fatal_tasks)]:
        assert {(t.error.code, t.attempts) for t in group.trajectories} == {("environment", 2)}
    for trajectory in (trajectory for group in groups[len(fatal_tasks) :] for trajectory in group.trajectories):
        assert_exact_logprobs(trajectory)
        assert (trajectory.reward, trajectory.attempts) == (1, 1)
    events = collections.defaultdict(list)
    for line in (tmp_path / "event_log").read_text().splitlines():
        event, behavior, name = line.split(" ")
        events[behavior, name].append(event)
    assert len(events) == 1 + 1000 + 7
    for (behavior, _), logged_events in events.items():  # A process that died cannot be closed.
        assert logged_events == (["reset"] if behavior in ("exit", "spin-with-signals-blocked") else ["reset", "close"])


async def test_generator_in_a_helper_module_is_reseeded(tmp_path):
    (tmp_path / "dice_helper.py").write_text("import random\nRNG = random.Random()\n")
    (tmp_path / "dice.py").write_text(
        "import dice_helper\nclass Dice:\n    def get_reward(self):\n        return dice_helper.RNG.random()\n"
    )
    async with start_service(env={"dice": {"target": f"{tmp_path}/dice.py:Dice", "isolated": True}}) as harness:
        group = await harness.run_group(env="dice", n=4)
    assert len({trajectory.reward for trajectory in group.trajectories}) == 4
