"""`--engine vllm`: a `vllm serve` process that is restarted when it exits and never outlives the service."""

import asyncio
import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from ...errors import SetupError
from ...runtime.process import ManagedProcess
from ...settings import Settings

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 10
_RESTART_DELAY_S = 1
_MIDDLEWARE_DIRECTORY = Path(__file__).with_name("middleware")
_LORA_FLAGS = ("--enable-lora", "--max-loras", "4", "--max-lora-rank", "64", "--api-server-count", "1")
_WEIGHT_UPDATE_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


class VllmSupervisor:
    """Runs `settings.vllm_command` on a free loopback port. With `weights_root`, it enables weight updates.

    Attributes:
        url: The server's base URL, which stays the same across restarts.
        api_key: The key that the server requires on all routes but `/health` and `/metrics`.
    """

    def __init__(self, settings: Settings) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        # Other local users and web pages can reach a loopback port, so vLLM always gets a key.
        self.api_key = settings.engine_api_key.get_secret_value() if settings.engine_api_key else secrets.token_hex(16)
        python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_MIDDLEWARE_DIRECTORY)]))
        self._variables = {"VLLM_API_KEY": self.api_key, "PYTHONPATH": python_path}
        if settings.weights_root:
            self._variables |= _WEIGHT_UPDATE_VARIABLES
        self._command = [
            *settings.vllm_command,
            settings.model,
            *("--logprobs-mode", "processed_logprobs"),
            "--enable-prompt-tokens-details",
            "--disable-uvicorn-access-log",
            *("--middleware", "rollout_vllm_auth.RequireApiKey"),
            *(_LORA_FLAGS if settings.weights_root else ()),
            *settings.vllm_args,
            *("--host", "127.0.0.1", "--port", str(port)),
        ]

    async def run(self, has_served: Callable[[], bool]) -> None:
        """Run vLLM until this task is cancelled, and restart it whenever it exits.

        Args:
            has_served: Returns whether vLLM has ever been ready. An exit before that raises `SetupError`.
        """
        while True:
            exit_code = await self._run_until_exit()
            if not has_served():
                raise SetupError(
                    f"`{self._command[0]}` exited with code {exit_code} before it was ready; see its output above"
                )
            log.error("vLLM exited with code %d; restarting it", exit_code)
            await asyncio.sleep(_RESTART_DELAY_S)

    async def _run_until_exit(self) -> int | None:
        """Run vLLM once and return its exit code. Its workers are killed too, or they would keep the GPU memory."""
        try:
            process = await ManagedProcess.start(
                self._command,
                env=os.environ | self._variables,
                stdout=sys.__stderr__,
                stop_timeout_s=_STOP_TIMEOUT_S,
            )
        except OSError as error:
            raise SetupError(
                f"--engine vllm: cannot run {self._command[0]!r} ({error.strerror or error}). "
                "Install the `vllm` extra, or set ROLLOUT_VLLM_COMMAND"
            ) from None
        async with process:
            try:
                return await process.wait()
            finally:
                await process.stop()
