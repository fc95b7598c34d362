"""Queues the calls of CPU-bound environments, so that their timeouts do not depend on how many episodes are running."""

import asyncio
import os
import weakref
from typing import Any

from ..call_target import CallTarget
from .subprocess import SubprocessExecutor

_MIN_CONCURRENT_CALLS = 2
_semaphores: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakKeyDictionary()


class CpuBoundExecutor(SubprocessExecutor):
    """Shares one slot per CPU with all other such executors. A call's timeout starts when it has a slot."""

    async def call(self, target: CallTarget, args: tuple[Any, ...], kwargs: dict[str, Any], timeout_s: float) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in _semaphores:
            _semaphores[loop] = asyncio.Semaphore(max(_MIN_CONCURRENT_CALLS, _count_cpus()))
        async with _semaphores[loop]:
            return await super().call(target, args, kwargs, timeout_s)


def _count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
