"""Polling until a condition holds."""

import asyncio
import time

TIMEOUT_S = 120


async def wait_until(condition, timeout=30):
    """Return the first truthy result of `condition()`. Raise TimeoutError after `timeout` seconds."""
    async with asyncio.timeout(timeout):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


def wait_until_sync(condition, description, timeout=TIMEOUT_S):
    """Return the first truthy result of `condition()`. Fail with `description` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.05)
    return value
