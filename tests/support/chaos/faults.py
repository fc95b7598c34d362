"""Faults that stop a busy component, restore it, and return the number of affected tasks, requests or groups."""

import os
import random
import signal
import time

import psycopg

from rollout_client import Client
from tests.support.chaos import trainer
from tests.support.chaos.workload import (
    ENGINE_CRASH_PROMPT,
    GROUP_SIZE,
    get_rejection_log_path,
    make_task,
)
from tests.support.cluster import get_http_status
from tests.support.waiting import TIMEOUT_S, wait_until_sync

_POISON_RUN_NAME = "poison"
_REJECT_INSERTS = """
CREATE FUNCTION report_full_disk() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'; END $$;
CREATE TRIGGER full_disk BEFORE INSERT ON tasks EXECUTE FUNCTION report_full_disk();
COMMIT;
CREATE TRIGGER full_disk BEFORE INSERT ON groups EXECUTE FUNCTION report_full_disk()
"""


def kill_replica(harness, rng):
    """Kill and restart a replica that is running tasks."""
    replica = rng.choice(harness.replicas)
    # Suspending the replica first keeps its task list stable.
    task_ids, is_reassigned = _suspend_busy_replica(harness, replica)
    replica.stop()
    replica.start()
    wait_until_sync(is_reassigned, "a dead replica's tasks to be restarted")
    replica.wait_until_ready()
    return len(task_ids)


def suspend_replica(harness, rng):
    """Suspend a replica until its lease expires. It resumes during or after the rerun of its tasks."""
    replica = rng.choice(harness.replicas)
    task_ids, is_reassigned = _suspend_busy_replica(harness, replica)
    wait_until_sync(is_reassigned, "a suspended replica's lease to expire")
    time.sleep(rng.uniform(0, 2))
    replica.popen.send_signal(signal.SIGCONT)
    replica.wait_until_ready()
    return len(task_ids)


def restart_postgres(harness, rng):
    """Crash PostgreSQL, for either less or more than `lease_s`."""
    affected_count = wait_until_sync(
        lambda: sum(len(harness.get_running_tasks(replica)) for replica in harness.replicas), "running tasks"
    )
    harness.postgres.stop()
    for replica in harness.replicas:
        wait_until_sync(lambda url=replica.url: get_http_status(f"{url}/readyz") == 503, "a replica to become unready")
        assert get_http_status(f"{replica.url}/healthz") == 200
    time.sleep(rng.choice([0, 1.2 * harness.lease_s]))
    harness.postgres.start()
    for replica in harness.replicas:
        replica.wait_until_ready()
    return affected_count


def restart_engine(harness, rng):
    """Kill and restart an engine that has requests in flight."""
    engine = rng.choice(harness.engines)

    def count_inflight_requests():
        engine_lists = [harness.http.get(f"{replica.url}/v1/engines").json()["engines"] for replica in harness.replicas]
        return sum(
            status["in_flight"] for statuses in engine_lists for status in statuses if status["url"] == engine.url
        )

    affected_count = wait_until_sync(count_inflight_requests, "requests at the engine")
    engine.stop()
    engine.start()
    engine.wait_until_ready()
    wait_until_sync(count_inflight_requests, "the engine to be used again")
    return affected_count


def kill_client(harness, _):
    """Kill and restart the trainer when it has groups after its checkpoint, which it must read again."""

    def count_unsaved_groups():
        with (harness.directory / trainer.GROUPS_PATH).open("rb") as groups:
            groups.seek(harness.read_checkpoint()["bytes"])
            return groups.read().count(b"\n")

    affected_count = 0
    while not affected_count:  # The trainer may save a checkpoint just before it is killed.
        wait_until_sync(count_unsaved_groups, "a client with unsaved groups")
        harness.trainer.stop()
        affected_count = count_unsaved_groups()
        harness.trainer.start()
    return affected_count


def submit_unstorable_task(harness, _):
    """Submit a task whose group PostgreSQL rejects."""
    with psycopg.connect(harness.store_url, autocommit=True) as connection:
        connection.execute("ALTER TABLE log ADD CONSTRAINT poison CHECK (env IS NOT NULL OR status <> 'ok') NOT VALID")
        _run_poison_task(harness, {"prompt": "Add up [1].", "budget": {"max_turns": 1}}, "unstorable")
        connection.execute("ALTER TABLE log DROP CONSTRAINT poison")
    return 1


def submit_engine_crashing_task(harness, _):
    """Submit a task whose prompt crashes every engine that receives it. Return the number of crashes."""
    return _run_poison_task(harness, {"prompt": ENGINE_CRASH_PROMPT}, "engine_crash")


def reject_engine_requests(harness, rng):
    """Make an engine pass `/health` and answer 503, until the tasks that were running have finished without it."""
    rejection_log = harness.directory / get_rejection_log_path(rng.choice(harness.engines).port)
    rejection_log.touch()
    wait_until_sync(rejection_log.read_text, "a rejected request")
    task_ids = _get_all_running_tasks(harness)
    wait_until_sync(lambda: not task_ids & _get_all_running_tasks(harness), "episodes to move to the other engine")
    rejection_count = len(rejection_log.read_text().splitlines())
    rejection_log.unlink()
    return rejection_count


def fill_disk(harness, _):
    """Make PostgreSQL reject new tasks and groups with its error for a full disk. Return the rejected writes."""

    def count_rejected_writes():
        return sum(replica.log.read_text().count("No space left on device") for replica in harness.replicas)

    url = f"{harness.url}/v1/runs/disposable"
    wait_until_sync(lambda: harness.http.put(url, json={}).is_success, "a run to be created")
    initial_count = count_rejected_writes()
    with psycopg.connect(harness.store_url, autocommit=True) as connection:
        connection.execute(_REJECT_INSERTS)
        affected_count = wait_until_sync(lambda: count_rejected_writes() - initial_count, "a group to be rejected")
        replica_url = f"{harness.replicas[0].url}/v1/runs/disposable"
        assert harness.http.post(f"{replica_url}/tasks", json={"tasks": [make_task(0)]}).status_code == 503
        wait_until_sync(lambda: harness.http.delete(url).status_code == 204, "the run to be deleted")
        for statement in ("TRIGGER full_disk ON tasks", "TRIGGER full_disk ON groups", "FUNCTION report_full_disk"):
            connection.execute(f"DROP {statement}")
    return affected_count


def _run_poison_task(harness, task, expected_code):
    """Check that `task` fails with `expected_code` and its metadata. Restart engines that crash, and count them."""
    crash_count = 0
    with Client(harness.url, _POISON_RUN_NAME, api_key=harness.api_key) as client:
        (task_id,) = client.submit([task | {"id": None, "n": 1, "metadata": {"poison": expected_code}}]).task_ids

        def restart_engines_and_get_group():
            nonlocal crash_count
            group = client.task(task_id, wait_s=0.2).group
            for engine in harness.engines:
                if engine.popen.poll() is not None:
                    crash_count += 1
                    engine.start()
            return group

        group = wait_until_sync(restart_engines_and_get_group, "the poison task to fail", 3 * TIMEOUT_S)
    assert group.status == "failed" and group.error.code == expected_code, group.error
    assert group.metadata == {"poison": expected_code}
    for engine in harness.engines:
        engine.wait_until_ready()
    for replica in harness.replicas:
        replica.wait_until_ready()
    return crash_count


def _get_all_running_tasks(harness):
    return set().union(*map(harness.get_running_tasks, harness.replicas))


def _suspend_busy_replica(harness, replica):
    """Suspend `replica`. Return its task ids and a predicate for whether one of them has since been restarted."""
    pid = replica.popen.pid
    while True:
        wait_until_sync(lambda: harness.get_running_tasks(replica), "running tasks")
        replica.popen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        position = harness.journal.get_position()
        task_ids = harness.get_running_tasks(replica)
        if task_ids:
            break
        replica.popen.send_signal(signal.SIGCONT)  # Its tasks finished before the signal arrived.

    def is_reassigned():
        return any(task_id in task_ids for _, task_id in harness.journal.get_starts_since(position))

    return task_ids, is_reassigned


FAULTS = [
    kill_replica,
    suspend_replica,
    restart_postgres,
    restart_engine,
    kill_client,
    submit_unstorable_task,
    submit_engine_crashing_task,
    reject_engine_requests,
    fill_disk,
]


def inject_faults(harness, min_episodes, seed, max_pause_s):
    """Inject rounds of all faults until `min_episodes` are saved. Yield each fault's name and affected count.

    `seed` determines the order, targets and durations. A pause of up to `max_pause_s` precedes each fault.
    """
    rng = random.Random(seed)
    while True:
        for fault in rng.sample(FAULTS, len(FAULTS)):
            time.sleep(rng.uniform(0, max_pause_s))
            yield fault.__name__, fault(harness, rng)
            harness.wait_for_progress()
        if harness.read_checkpoint()["cursor"] * GROUP_SIZE >= min_episodes:
            return
