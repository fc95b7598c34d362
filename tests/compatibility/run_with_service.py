"""Start a scripted engine and `rollout serve`, run a command against the service, and exit with the command's status.

Usage: python run_with_service.py COMMAND [ARGUMENT ...]

The service's URL is appended to the command's arguments. The service is the one installed for this interpreter; the
command may use another environment.
"""

import asyncio
import re
import sys
import tempfile
from pathlib import Path

from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm, tool_call

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTUP_TIMEOUT_S = 180
COMMAND_TIMEOUT_S = 180
SHUTDOWN_TIMEOUT_S = 60


def generate_completion(turn):
    """Call the calculator with the last question's expression, then answer with the tool result."""
    *_, question = re.finditer(r"What is (.+?)\?", turn.text)
    tool_result = re.search(r"</tool_call>\D*(\d+)", turn.text[question.end() :])
    if tool_result is None:
        return tool_call("calculator", expression=question[1])
    return f"The answer is {tool_result[1]}."


async def wait_for_service_url(service, log_path):
    """Return the URL that the process `service` logs to `log_path` when it starts listening."""
    async with asyncio.timeout(STARTUP_TIMEOUT_S):
        while service.returncode is None:
            match = re.search(r"listening on (\S+)\n", log_path.read_text(encoding="utf-8"))
            if match:
                return match[1]
            await asyncio.sleep(0.05)
    raise RuntimeError(f"rollout serve exited with status {service.returncode} before listening")


async def wait_for_exit(process, timeout_s):
    """Return the exit status of `process`. Kill it and raise TimeoutError if it still runs after `timeout_s`."""
    try:
        return await asyncio.wait_for(process.wait(), timeout_s)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def run_with_service(command, working_directory, log_path):
    """Run `command` against a new service and return its exit status. The service logs to `log_path`."""
    async with ScriptedVllm(ChatModel.load(MODEL_NAME), generate_completion) as engine:
        executable = Path(sys.executable).with_name("rollout")
        arguments = ["serve", "--model", MODEL_NAME, "--engine", engine.url, "--port", "0"]
        with log_path.open("w") as log_file:
            service = await asyncio.create_subprocess_exec(
                executable, *arguments, cwd=working_directory, stdout=log_file, stderr=log_file
            )
        try:
            service_url = await wait_for_service_url(service, log_path)
            client = await asyncio.create_subprocess_exec(*command, service_url, cwd=working_directory)
            return await wait_for_exit(client, COMMAND_TIMEOUT_S)
        finally:
            if service.returncode is None:
                service.terminate()
            await wait_for_exit(service, SHUTDOWN_TIMEOUT_S)


def main():
    with tempfile.TemporaryDirectory() as working_directory:
        log_path = Path(working_directory) / "service.log"
        log_path.touch()
        exit_status = None
        try:
            exit_status = asyncio.run(run_with_service(sys.argv[1:], working_directory, log_path))
        finally:
            if exit_status != 0:
                print(f"Output of rollout serve:\n{log_path.read_text(encoding='utf-8')}", file=sys.stderr)
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
