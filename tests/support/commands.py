"""Runs the `rollout` command as a process."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run_rollout_command(*arguments, timeout=240, **options):
    """Run `rollout` with `arguments` and return the completed process."""
    command = [sys.executable, "-m", "rollout_service", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


@contextlib.contextmanager
def start_service_process(directory, *arguments, **options):
    """Start `rollout serve` in `directory` and yield the process, with its `url` and the path of its `log`."""
    log_path = Path(tempfile.mkdtemp(dir=directory)) / "log"
    command = [sys.executable, "-m", "rollout_service", "serve", "--port", "0", *map(str, arguments)]
    with (
        log_path.open("w") as output,
        subprocess.Popen(command, cwd=directory, stdout=output, stderr=output, **options) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not (match := re.search(r"listening on (\S+)\n", log_path.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
            process.url = match[1]
            process.log = log_path
            yield process
        finally:
            process.kill()
