"""The environment class for the `command` setting: an agent program that runs once per episode."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
from pydantic import ValidationError

from ..runtime.process import ManagedProcess
from ..settings import EnvSettings
from ..task import StrictModel, format_validation_error
from .errors import EnvironmentSetupError
from .protocol import Endpoint, EnvironmentFailure

DISABLE_TRACING_VARIABLE = "OPENAI_AGENTS_DISABLE_TRACING"
"""Unless this is set, the OpenAI Agents SDK uploads each episode to OpenAI."""
_SEARCH_PATH_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_ALWAYS_INHERITED_VARIABLES = (
    *("PATH", "HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE"),
    *("TZ", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH", DISABLE_TRACING_VARIABLE),
)
_MAX_STDOUT_BYTES = 2**20
_MAX_STDERR_BYTES = 2000


class _CommandOptions(StrictModel):
    """The `options` of an environment that has a `command`."""

    variables: dict[str, str] = {}  # noqa: RUF012
    inherit: list[str] = []  # noqa: RUF012
    args: list[str] = []  # noqa: RUF012
    """The keys of the task's `args` that the program may read. The others may hold the answer."""
    cwd: str | None = None
    reports_reward: bool = False


class _CommandResult(NamedTuple):
    """A command's exit code, and the last bytes of its two output streams."""

    exit_code: int | None
    stdout: str
    stderr: str


class _CommandAgent:
    """An agent that is a program."""

    isolated = False  # The program already runs in its own process.
    _command: ClassVar[list[str]]
    _options: ClassVar[_CommandOptions]
    _accepts_prompt = False

    def __init__(self, **_: object) -> None:
        self.output = ""
        """The end of the program's stdout, for reward functions."""
        self._reward_json: bytes | None = None

    async def reset(self, /, **args: Any) -> None:
        self._args = {name: value for name, value in args.items() if name in self._options.args}

    async def run(self, endpoint: Endpoint) -> None:
        """Run the program with the last user message as its stdin. Raise if its exit code is not 0."""
        user_texts = [message["content"] for message in endpoint.messages if message["role"] == "user"]
        with tempfile.TemporaryDirectory(prefix="rollout-agent-", ignore_cleanup_errors=True) as directory:
            task_path = Path(directory, "task.json")
            prompt_path = Path(directory, "prompt.txt")
            reward_path = Path(directory, "reward.json")
            episode_directory = Path(directory, "work")
            episode_directory.mkdir()
            task_path.write_bytes(msgspec.json.encode({"messages": endpoint.messages, "args": self._args}))
            prompt_path.write_bytes(user_texts[-1].encode() if user_texts else b"")
            file_variables = {"ROLLOUT_TASK_FILE": str(task_path), "ROLLOUT_REWARD_FILE": str(reward_path)}
            variables = self._build_variables(endpoint) | file_variables
            working_directory = Path(self._options.cwd or episode_directory)
            result = await _run_command(self._command, variables, prompt_path, working_directory)
            self.output = result.stdout
            self._reward_json = reward_path.read_bytes() if reward_path.is_file() else None
        if result.exit_code:
            error_class = EnvironmentFailure if result.exit_code == os.EX_TEMPFAIL else ChildProcessError
            message = f"{self._command[0]} exited with status {result.exit_code}"
            stderr = result.stderr.strip()
            raise error_class(f"{message}: {stderr}" if stderr else message)

    def _build_variables(self, endpoint: Endpoint) -> dict[str, str]:
        """Return the program's environment variables. It inherits only listed ones, because others may be secret."""
        inherited_names = (*_ALWAYS_INHERITED_VARIABLES, *self._options.inherit)
        variables = {name: os.environ[name] for name in inherited_names if name in os.environ} | self._options.variables
        for name in variables.keys() & _SEARCH_PATH_VARIABLES:  # The program has another working directory.
            variables[name] = os.pathsep.join(map(os.path.abspath, filter(None, variables[name].split(os.pathsep))))
        return (
            variables
            | dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), endpoint.base_url)
            | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), endpoint.api_key)
            | {"ANTHROPIC_BASE_URL": endpoint.base_url.removesuffix("/v1")}
        )


class _RewardReportingCommandAgent(_CommandAgent):
    """An agent that is a program, and reports its own reward."""

    async def get_reward(self) -> Any:
        if self._reward_json is None:
            raise ValueError("the command did not write a reward to $ROLLOUT_REWARD_FILE")
        return msgspec.json.decode(self._reward_json)


def create_command_class(name: str, settings: EnvSettings) -> type:
    """Validate the `settings` of the environment `name`, and return a class that runs `settings.command`."""
    assert settings.command
    if settings.target is not None:
        raise EnvironmentSetupError(name, "set either target or command, not both")
    try:
        options = _CommandOptions.model_validate(settings.options)
    except ValidationError as error:
        raise EnvironmentSetupError(name, format_validation_error(error, "options")) from None
    if options.cwd and not Path(options.cwd).is_dir():
        raise EnvironmentSetupError(name, f"options.cwd: there is no directory {options.cwd!r}")
    command = list(map(_resolve_path_argument, settings.command))
    program = command[0]
    if not shutil.which(program, path=options.variables.get("PATH")):
        hint = "write the program and each argument as separate list items, because no shell parses the command"
        raise EnvironmentSetupError(name, f"command: there is no program {program!r}; {hint}")
    base = _RewardReportingCommandAgent if options.reports_reward else _CommandAgent
    return type("Command", (base,), {"_command": command, "_options": options, "__doc__": base.__doc__})


def _resolve_path_argument(argument: str) -> str:
    """Make `argument` absolute if it is the path of an existing file, or of a directory and contains a slash.

    A plain word is unchanged, because it may be a subcommand or a program on PATH.
    """
    if argument.startswith("/"):
        return argument
    path = Path.cwd() / argument
    with contextlib.suppress(OSError):  # A long argument, such as a script, is not a valid path.
        if path.exists() if "/" in argument else "." in argument and path.is_file():
            return str(path)
    return argument


async def _run_command(command: list[str], variables: dict[str, str], stdin_path: Path, cwd: Path) -> _CommandResult:
    """Run `command` until it exits. None of its descendants survives this call, even if the call is cancelled."""
    try:
        with stdin_path.open("rb") as stdin:
            process = await ManagedProcess.start(
                command,
                env=variables,
                cwd=cwd,
                stdin=stdin,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
            )
    except OSError as error:
        hint = "if the machine is out of processes, memory or file descriptors, lower max_instances"
        raise EnvironmentFailure(f"the command did not start: {error}; {hint}") from None
    async with process:
        stdout, stderr = await asyncio.gather(
            _read_tail(process.stdout, _MAX_STDOUT_BYTES), _read_tail(process.stderr, _MAX_STDERR_BYTES)
        )
        return _CommandResult(await process.wait(), stdout, stderr)


async def _read_tail(stream: asyncio.StreamReader | None, max_bytes: int) -> str:
    """Read `stream` to its end, and return its last `max_bytes` as text."""
    tail = bytearray()
    while stream and (chunk := await stream.read(2**16)):
        tail += chunk
        del tail[:-max_bytes]
    return tail.decode(errors="replace")
