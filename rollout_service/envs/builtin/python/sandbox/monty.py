"""The Monty sandbox: a Python subset whose only I/O is host callbacks. It gets only the `print` callback."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pydantic_monty

from .....errors import format_exception
from ....protocol import EnvironmentFailure
from .protocol import SandboxLostError, SandboxOptions, SandboxTimeoutError

# Monty requires a wall time limit, which would make results depend on the load. Its code cannot sleep or block, so
# the CPU time limit ends every call.
_NO_TIMEOUT_S = 10**6


class MontySandbox:
    """A `Sandbox` that runs code in one Monty worker process."""

    def __init__(self, options: SandboxOptions) -> None:
        self._options = options
        self._exit_stack = contextlib.ExitStack()
        try:
            pool = pydantic_monty.Monty(
                min_processes=0,  # Otherwise the pool would replace a worker that is about to be closed.
                max_processes=1,
                request_timeout=_NO_TIMEOUT_S,
                execution_clock="cpu" if sys.platform == "linux" else "wall",
            )
            checkout = self._exit_stack.enter_context(pool).checkout(
                limits={"max_feed_duration_secs": options.timeout_s, "max_memory": options.memory_mb << 20},
                os_policy={"sleep": "zero"},
            )
            self._session = self._exit_stack.enter_context(checkout)
        except Exception as error:
            self._exit_stack.close()
            raise EnvironmentFailure(f"the monty sandbox did not start. {format_exception(error)}") from None
        # Monty's call blocks signal handlers, so it runs in a thread while the main thread waits.
        self._executor = self._exit_stack.enter_context(ThreadPoolExecutor(1))

    def run(self, code: str, write: Callable[[str], None]) -> None:
        """Execute `code`, passing its output to `write`. Kill the worker if the call is interrupted."""
        worker_pid = self._session.worker_pid
        # The trailing `None` prevents any value from being copied out of the sandbox.
        future = self._executor.submit(
            self._session.feed_run, f"{code}\nNone", print_callback=lambda _, text: write(text)
        )
        try:
            future.result()
        except pydantic_monty.MontyCrashedError as error:
            raise (
                SandboxTimeoutError(self._options) if error.timed_out else SandboxLostError("The interpreter crashed.")
            ) from None
        except (pydantic_monty.MontyRuntimeError, pydantic_monty.MontySyntaxError) as error:
            # A limit stops Monty in the middle of an operation, and its heap may then be inconsistent.
            if isinstance(error.exception(), TimeoutError):
                raise SandboxTimeoutError(self._options) from None
            if isinstance(error.exception(), MemoryError):
                raise SandboxLostError(
                    f"MemoryError: the code needed more than {self._options.memory_mb} MB."
                ) from None
            write(error.display())
        finally:
            if worker_pid and not future.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker_pid, signal.SIGKILL)

    def close(self) -> None:
        self._exit_stack.close()
