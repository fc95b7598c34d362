"""The queue for the calls of CPU-bound environments."""

import asyncio

from rollout_service.envs.executors import cpu_queue
from rollout_service.envs.executors.subprocess import SubprocessExecutor


async def test_calls_beyond_the_cpu_count_wait_before_their_timeout_starts(monkeypatch):
    started_calls = []
    can_finish = asyncio.Event()

    async def record_call(self, target, args, kwargs, timeout_s):
        started_calls.append(timeout_s)
        await can_finish.wait()

    monkeypatch.setattr(cpu_queue, "_count_cpus", lambda: 3)
    monkeypatch.setattr(SubprocessExecutor, "call", record_call)
    calls = asyncio.gather(*(cpu_queue.CpuBoundExecutor("maths", None).call(None, (), {}, 5) for _ in range(40)))
    await asyncio.sleep(0)
    assert len(started_calls) == 3
    can_finish.set()
    await calls
    assert started_calls == [5] * 40
