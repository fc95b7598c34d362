"""A cluster under load, its observable state, and the final checks of the chaos test."""

import contextlib
import json
import secrets
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx

from rollout_client import read_groups
from tests.support import cluster
from tests.support.chaos import trainer
from tests.support.chaos.workload import GROUP_SIZE, JOURNAL_PATH, RUN_NAME, RunningSumEnvironment
from tests.support.commands import run_rollout_command
from tests.support.postgres import PostgresServer
from tests.support.saved_tokenizer import save_tokenizer
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import TIMEOUT_S, wait_until_sync

REPLICA_COUNT = 3
ENGINE_COUNT = 2


class EpisodeJournal:
    """Reads the episode starts and ends that the environments append to `file`."""

    def __init__(self, file):
        self._file = file
        self._partial_line = ""
        self._open_episode_counts = defaultdict(Counter)
        self._starts = []

    def get_running_tasks(self, pid):
        """Return the ids of the tasks that have an open episode in the process `pid`."""
        self._read_new_entries()
        return set(+self._open_episode_counts[pid])

    def get_position(self):
        """Return the number of episodes started so far."""
        self._read_new_entries()
        return len(self._starts)

    def get_starts_since(self, position):
        """Return the pid and the task id of each episode started after `position`."""
        self._read_new_entries()
        return self._starts[position:]

    def _read_new_entries(self):
        *lines, self._partial_line = (self._partial_line + self._file.read()).split("\n")
        for pid, task_id, change in map(str.split, lines):
            self._open_episode_counts[int(pid)][task_id] += int(change)
            if int(change) > 0:
                self._starts.append((int(pid), task_id))


class ChaosHarness:
    """Runs the cluster, a trainer that connects through nginx, and a second reader of server-sent events."""

    def __init__(self, directory, lease_s, drain_s, episodes_per_replica):
        self.directory = directory
        self.lease_s = lease_s
        self.api_key = secrets.token_hex(16)
        self._settings = {"lease_s": lease_s, "drain_s": drain_s, "max_episodes": episodes_per_replica}
        # The window is 1.5 times the capacity of the replicas.
        self._window_size = 3 * REPLICA_COUNT * episodes_per_replica // (2 * GROUP_SIZE)
        self._streamed_groups = []
        self._connection_count = 0
        self._stopped = threading.Event()

    @contextlib.contextmanager
    def start(self):
        """Start all processes, and yield once the trainer and every replica make progress."""
        directory = self.directory
        model = self.directory / "model"
        save_tokenizer(model)
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            executor = enter(ThreadPoolExecutor(1))
            stack.callback(self._stopped.set)
            self.journal = EpisodeJournal(enter((directory / JOURNAL_PATH).open("w+")))
            self.postgres = enter(PostgresServer())
            self.store_url = self.postgres.new_database()
            self.engines = [
                enter(
                    cluster.start_server_process(
                        directory / f"engine-{index}.log", "/health", f"{__package__}.engine", model
                    )
                )
                for index in range(ENGINE_COUNT)
            ]
            settings = self._settings | {
                "model": model,
                "engine": ",".join(engine.url for engine in self.engines),
                "env": f"sum={RunningSumEnvironment.__module__}:RunningSumEnvironment",
                "store": self.store_url,
                "api_key": self.api_key,
            }
            self.replicas = [
                enter(cluster.start_replica(directory / f"replica-{index}.log", **settings))
                for index in range(REPLICA_COUNT)
            ]
            self.url = enter(cluster.start_nginx(directory / "nginx.log", [replica.port for replica in self.replicas]))
            self.http = enter(httpx.Client(headers={"authorization": f"Bearer {self.api_key}"}, timeout=TIMEOUT_S))
            for server in self.engines + self.replicas:
                server.wait_until_ready()
            command = sys.executable, "-m", trainer.__name__, self.url, self._window_size
            self.trainer = enter(
                cluster.start_process(
                    cluster.RestartableProcess(directory / "trainer.log", *command, ROLLOUT_API_KEY=self.api_key)
                )
            )
            self.wait_for_progress()
            self._stream_reader = executor.submit(self._read_event_stream)
            yield self

    def read_checkpoint(self):
        return trainer.load_checkpoint(self.directory / trainer.CHECKPOINT_PATH)

    def get_running_tasks(self, replica):
        return self.journal.get_running_tasks(replica.popen.pid)

    def wait_for_progress(self):
        """Wait until the trainer has saved more groups and every replica has started more episodes."""
        cursor = self.read_checkpoint()["cursor"]
        position = self.journal.get_position()

        def has_progressed():
            for process in (self.trainer, *self.replicas, *self.engines):
                process.assert_alive()
            active_pids = {pid for pid, _ in self.journal.get_starts_since(position)}
            return self.read_checkpoint()["cursor"] > cursor and all(
                replica.popen.pid in active_pids for replica in self.replicas
            )

        wait_until_sync(
            has_progressed,
            f"the trainer and every replica to make progress (see the logs in {self.directory})",
            2 * TIMEOUT_S,
        )

    def finish_and_verify(self):
        """Finish the run, verify that each accepted task has exactly one exact group, and return statistics."""
        (self.directory / trainer.STOP_PATH).touch()
        assert self.trainer.popen.wait(TIMEOUT_S) == 0, self.trainer.log.read_text()
        self._stream_reader.result(TIMEOUT_S)
        file = self.directory / trainer.GROUPS_PATH
        saved_groups = []
        counts = Counter()
        for group in read_groups(file):
            saved_groups.append((group.seq, group.task_id))
            assert group.status == "ok" and len(group.trajectories) == GROUP_SIZE, (group.task_id, group.error)
            for trajectory in group.trajectories:
                assert_exact_logprobs(trajectory)
                assert trajectory.reward == 1, f"task {group.task_id} lost or repeated a tool call"
                retried_count = sum(turn.requests > 1 for turn in trajectory.turns)
                counts.update({"episodes": 1, "turns": len(trajectory.turns), "retried turns": retried_count})
        accepted_ids = set((self.directory / trainer.ACCEPTED_PATH).read_text().split())
        assert [seq for seq, _ in saved_groups] == list(range(1, len(saved_groups) + 1)), "seq has a gap or a duplicate"
        assert sorted(task_id for _, task_id in saved_groups) == sorted(accepted_ids), (
            "a task has no group or several groups"
        )
        assert self._streamed_groups == saved_groups, "the stream and the trainer saw different logs"
        run = self.http.get(f"{self.url}/v1/runs/{RUN_NAME}").json()
        assert (run["submitted"], run["cursor"], run["pending"]) == (len(saved_groups), len(saved_groups), 0), run
        check_result = run_rollout_command("check", file)
        assert check_result.returncode == 0, check_result.stdout + check_result.stderr
        for replica in self.replicas:
            log = replica.log.read_text()
            assert self.api_key not in log and "Traceback" not in log, f"see {replica.log}"
        start_count = sum(task_id in accepted_ids for _, task_id in self.journal.get_starts_since(0))
        recovery_counts = {
            "restarted episodes": start_count - counts["episodes"],
            "stream connections": self._connection_count,
        }
        return {"groups": len(saved_groups), **counts, **recovery_counts}

    def _read_event_stream(self):
        """Read the stream like a browser's EventSource, which reconnects with the last event id."""
        while not self._stopped.wait(0.1):
            headers = {"last-event-id": str(self._streamed_groups[-1][0] if self._streamed_groups else 0)}
            url = f"{self.url}/v1/runs/{RUN_NAME}/stream"
            with contextlib.suppress(httpx.TransportError), self.http.stream("GET", url, headers=headers) as response:
                if response.status_code in (502, 503):
                    continue
                response.raise_for_status()
                self._connection_count += 1
                event = {}
                for line in response.iter_lines():
                    if line:
                        name, _, event[name] = line.partition(": ")
                        continue
                    event_type = event.pop("event", None)
                    if event_type == "group":
                        self._streamed_groups.append((int(event["id"]), json.loads(event["data"])["task_id"]))
                        if len(self._streamed_groups) % 25 == 0:  # Reconnect even if no fault affects this replica.
                            break
                    elif event_type == "end":
                        return
