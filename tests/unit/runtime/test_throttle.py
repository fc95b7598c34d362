"""The throttle that keeps the event loop responsive when many episodes are ready at once."""

import asyncio
from collections import Counter

from rollout_service.runtime.throttle import MAX_CALLERS_PER_ITERATION, EventLoopThrottle


async def test_callers_pass_in_fifo_batches_that_skip_cancelled_callers():
    throttle = EventLoopThrottle()
    passed = []
    iteration = 0

    async def pass_throttle(index):
        await throttle.wait()
        passed.append((index, iteration))

    callers = [asyncio.create_task(pass_throttle(index)) for index in range(500)]
    await asyncio.sleep(0)
    for caller in callers[100:200]:
        caller.cancel()
    while len(passed) < 400 and (iteration := iteration + 1) < 500:
        await asyncio.sleep(0)
    assert [index for index, _ in passed] == [*range(100), *range(200, 500)]
    assert max(Counter(iteration for _, iteration in passed).values()) == MAX_CALLERS_PER_ITERATION
