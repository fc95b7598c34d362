"""Tasks that an environment leaves running on the service's event loop."""

import asyncio
import sys

import uvloop

from rollout_service.cli.process import run_despite_exits


def test_sys_exit_in_a_background_task_does_not_stop_the_event_loop(caplog):
    finished = []

    async def exit_process():
        sys.exit(3)

    async def main():
        background = asyncio.create_task(exit_process())
        await asyncio.wait([background])
        finished.append(background.exception().code)

    loop = uvloop.new_event_loop()
    run_despite_exits(loop, main())
    loop.close()
    assert finished == [3] and "the service continues" in caplog.text
