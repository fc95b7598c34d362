"""An agent with injectable faults, as a class and as a program. It uses no SDK, so it starts quickly."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path


def request_completion(base_url, api_key, text):
    """Return the model's completion for the user message `text`."""
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"authorization": f"Bearer {api_key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def inject_fault(behavior, pid_file):
    """Start one child in this process group and one in a new session, then act as `behavior` selects."""
    children = [subprocess.Popen(["sleep", "300"], start_new_session=detach).pid for detach in (False, True)]
    with Path(pid_file).open("a") as file:
        print(os.getpid(), *children, file=file)
    if behavior == "raises":
        raise KeyError("bug")
    if behavior == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if behavior == "hangs":
        for signal_number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(signal_number, signal.SIG_IGN)
        time.sleep(300)


class FaultyAgent:
    """Calls the model once, then injects the fault that its args select."""

    def reset(self, behavior, pid_file):
        self.behavior = behavior
        self.pid_file = pid_file

    async def run(self, endpoint):
        request_completion(endpoint.base_url, endpoint.api_key, "Go.")  # This blocks the event loop.
        inject_fault(self.behavior, self.pid_file)
        await asyncio.sleep(0)


if __name__ == "__main__":
    args = json.loads(Path(os.environ["ROLLOUT_TASK_FILE"]).read_bytes())["args"]
    print(
        request_completion(
            os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], sys.stdin.buffer.read().decode()
        )
    )
    if "behavior" in args:
        inject_fault(**args)
    if "reward" in args:
        Path(os.environ["ROLLOUT_REWARD_FILE"]).write_text(json.dumps(args["reward"]))
    json.dump(dict(os.environ), sys.stdout)
    sys.exit(args.get("status", 0))
