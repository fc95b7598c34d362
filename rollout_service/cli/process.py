"""Runs the service as a process: logging, signal handling, and an exit that nothing can block."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from ..app import Service
from ..runtime.garbage_collection import run_garbage_collection_loop
from ..runtime.logs import configure_logging
from ..runtime.process import schedule_exit
from ..settings import Settings
from .secret_variables import remove_secret_variables

log = logging.getLogger(__name__)
_SHUTDOWN_TIMEOUT_S = 30
"""The time after the drain to cancel tasks, store groups, close streams and stop vLLM."""


def run_service(
    settings: Settings,
    job: Callable[[Service], Coroutine[Any, Any, object]] | None = None,
    log_level: int = logging.INFO,
) -> bool:
    """Serve until SIGTERM or SIGINT arrives, or until `job` has finished. Return whether a signal arrived."""
    configure_logging(settings.log_format)
    logging.getLogger("rollout_service").setLevel(log_level)
    service = Service(remove_secret_variables(settings))
    stop_requested = service.supervisor.stop_requested
    is_signalled = False
    gc.freeze()  # Later collections skip the libraries and the tokenizer.
    gc.enable()

    def handle_signal(signal_number: int) -> None:
        nonlocal is_signalled
        if is_signalled:
            os._exit(128 + signal_number)  # Nothing is lost: unfinished tasks run again at the next start.
        is_signalled = True
        log.info("stopping; a second signal stops at once")
        stop_requested.set()

    async def serve() -> None:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal, signal_number)
        async with service.running():
            collector = asyncio.create_task(run_garbage_collection_loop(lambda: service.dispatcher.episode_count))
            try:
                await service.run_until_stopped(job(service) if job else stop_requested.wait())
            finally:
                exit_timer = schedule_exit(settings.drain_s + _SHUTDOWN_TIMEOUT_S, 1)
        exit_timer.cancel()
        collector.cancel()

    # `uvloop.run` would wait forever for a tool that ignores cancellation.
    run_despite_exits(uvloop.new_event_loop(), serve())
    return is_signalled


def run_despite_exits(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, None]) -> None:
    """Run `main` on `loop`, and restart the loop if another task stops it.

    asyncio stops its loop when any task or callback raises SystemExit, even one that an environment left running.
    """
    task = loop.create_task(main)
    while not task.done():
        try:
            loop.run_until_complete(task)
        except (SystemExit, KeyboardInterrupt) as error:
            if task.done():
                raise
            log.error("a background task raised %r; the service continues", error, exc_info=error)
