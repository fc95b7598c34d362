"""Replicas behind nginx lose no group when components fail, and fail no call during a rolling restart."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_client import Client
from tests.support.chaos.faults import FAULTS, inject_faults
from tests.support.chaos.harness import ChaosHarness
from tests.support.chaos.workload import RUN_NAME, make_task
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until_sync

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def harness(tmp_path):
    with ChaosHarness(tmp_path, lease_s=3, drain_s=0.5, episodes_per_replica=32).start() as harness:
        yield harness


def test_every_task_produces_one_exact_group_under_every_fault(harness):
    affected_counts = dict(inject_faults(harness, min_episodes=0, seed=0, max_pause_s=0))
    statistics = harness.finish_and_verify()
    assert len(affected_counts) == len(FAULTS) and all(affected_counts.values())
    assert statistics["restarted episodes"] and statistics["retried turns"] and statistics["stream connections"] > 1


def run_training_step(client, step):
    """Make the calls of one step of a synchronous trainer."""
    (group,) = client.rollout([make_task(step) | {"args": make_task(step)["args"] | {"task": "other"}}])
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
    assert client.pause().paused
    assert client.resume(step + 1).version == step + 1


def submit_and_cancel(client, step):
    (task_id,) = client.submit(["Add up [1]."]).task_ids
    client.cancel([task_id])
    assert client.task(task_id).state == "finished"
    assert client.info().submitted == step + 1


def read_run(client, _):
    assert client.pull(limit=1).run_id == client.info().run_id


def test_a_rolling_restart_under_load_fails_no_call(harness):
    stopped = threading.Event()

    def repeat_until_stopped(run_step, run, **options):
        with Client(harness.url, run, api_key=harness.api_key, **options) as client:
            step_count = 0
            while not stopped.wait(0.05):
                run_step(client, step_count)
                step_count += 1
            return step_count

    with ThreadPoolExecutor(3) as executor:
        futures = [
            executor.submit(repeat_until_stopped, run_training_step, "train"),
            executor.submit(repeat_until_stopped, submit_and_cancel, "cancel"),
            # Without client retries: nginx must hide a restart from readers.
            executor.submit(repeat_until_stopped, read_run, RUN_NAME, patience_s=0),
        ]
        try:
            for replica in harness.replicas:
                wait_until_sync(lambda replica=replica: harness.get_running_tasks(replica), "running tasks")
                assert replica.stop(signal.SIGTERM) == 0
                replica.start()
                replica.wait_until_ready()
        finally:
            stopped.set()
    assert min(future.result() for future in futures) > 1
    harness.wait_for_progress()
    statistics = harness.finish_and_verify()
    assert statistics["restarted episodes"] and statistics["stream connections"] > 1
