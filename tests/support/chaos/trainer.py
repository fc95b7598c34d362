"""A client that submits tasks and saves their groups, and that can be killed at any time.

It submits a window of tasks ahead of its checkpoint, until `STOP_PATH` exists in its working directory.
"""

import json
import os
import sys
from pathlib import Path

from rollout_client import Client, write_groups
from tests.support.chaos.workload import RUN_NAME, make_task

GROUPS_PATH = Path("groups.jsonl")
ACCEPTED_PATH = Path("accepted")
CHECKPOINT_PATH = Path("checkpoint.json")
STOP_PATH = Path("stop")
CHECKPOINT_INTERVAL = 8


def load_checkpoint(path):
    """Return the checkpoint at `path`, or the initial state if there is none."""
    return json.loads(path.read_text()) if path.exists() else {"cursor": 0, "bytes": 0, "run_id": None}


def run_trainer(url, window_size):
    """Resume from the checkpoint, and keep `window_size` tasks submitted ahead of it."""
    checkpoint = load_checkpoint(CHECKPOINT_PATH)
    GROUPS_PATH.touch()
    os.truncate(GROUPS_PATH, checkpoint["bytes"])  # A real trainer also loses the steps after its checkpoint.
    with Client(url, RUN_NAME, run_id=checkpoint["run_id"]) as client, ACCEPTED_PATH.open("a", buffering=1) as accepted:

        def submit_tasks(start, end):
            print(*client.submit(map(make_task, range(start, end))).task_ids, file=accepted)

        # After a restart, some or all of these tasks are duplicates.
        submit_tasks(checkpoint["cursor"], checkpoint["cursor"] + window_size)
        is_submitting = True
        for group in client.stream(after=checkpoint["cursor"]):
            write_groups(GROUPS_PATH, [group])
            if not is_submitting or group.seq % CHECKPOINT_INTERVAL:
                continue
            temporary_path = CHECKPOINT_PATH.with_suffix(".new")
            temporary_path.write_text(
                json.dumps({"cursor": group.seq, "bytes": GROUPS_PATH.stat().st_size, "run_id": client.run_id})
            )
            temporary_path.replace(CHECKPOINT_PATH)
            client.ack(group.seq, keep_after=0)  # A full disk must not expire groups that the stream has yet to send.
            submit_tasks(group.seq + window_size - CHECKPOINT_INTERVAL, group.seq + window_size)
            if STOP_PATH.exists():
                is_submitting = False
                client.close_run()


if __name__ == "__main__":
    run_trainer(sys.argv[1], int(sys.argv[2]))
