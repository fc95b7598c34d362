"""An agent's parallel requests suspend the episode timeout in overlapping contexts."""

import asyncio

from rollout_service.runtime.deadline import Deadline


async def test_the_timeout_stays_suspended_until_the_last_parallel_wait_ends():
    deadline = Deadline(0.5)

    async def sleep_suspended(seconds):
        with deadline.suspend():
            await asyncio.sleep(seconds)

    async with deadline.enforce():
        await asyncio.gather(sleep_suspended(0), sleep_suspended(0.7))
    assert deadline.suspended_s > 0.6
