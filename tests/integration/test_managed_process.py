"""`ManagedProcess`: however a program ends, none of its descendants survives."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from rollout_service.runtime.process import ManagedProcess
from tests.support.process_state import is_process_running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")

# Starts one child in its process group and one in a new session, prints the three IDs, and exits at EOF on stdin.
PROGRAM = """
import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, {sigterm_handler})
children = [subprocess.Popen(["sleep", "60"], start_new_session=detach).pid for detach in (False, True)]
print(os.getpid(), *children, flush=True)
sys.stdin.read()
sys.exit(3)
"""


async def start_program(sigterm_handler="signal.SIG_IGN", **options):
    """Start `PROGRAM`. Return its `ManagedProcess`, and the IDs of the program and its children."""
    command = [sys.executable, "-S", "-c", PROGRAM.format(sigterm_handler=sigterm_handler)]
    pipe = asyncio.subprocess.PIPE
    process = await ManagedProcess.start(command, stdin=pipe, stdout=pipe, **options)
    pids = [int(pid) for pid in (await process.stdout.readline()).split()]
    assert len(pids) == 3 and pids[0] == process.pid
    return process, pids


async def test_descendants_are_killed_when_the_program_exits():
    process, pids = await start_program()
    async with process:
        process.stdin.close()
        assert await process.wait() == 3
        assert not any(map(is_process_running, pids))


async def test_wait_returns_none_after_its_timeout():
    process, pids = await start_program()
    async with process:
        assert await process.wait(0.01) is None
        assert all(map(is_process_running, pids))


async def test_stop_lets_the_program_handle_sigterm():
    process, pids = await start_program("lambda *_: os._exit(7)", stop_timeout_s=60)
    async with process:
        await process.stop()
        assert process.exit_code == 7
        assert not any(map(is_process_running, pids))


@pytest.mark.parametrize("stop_timeout_s", [0, 0.1])
async def test_stop_kills_a_program_that_ignores_sigterm(stop_timeout_s):
    process, pids = await start_program(stop_timeout_s=stop_timeout_s)
    async with process:
        await process.stop()
        assert process.exit_code == 128 + signal.SIGKILL
        assert not any(map(is_process_running, pids))


async def test_cancellation_kills_descendants_without_waiting_for_the_stop_timeout():
    process, pids = await start_program(stop_timeout_s=600)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01), process:
            await process.wait()
    assert not any(map(is_process_running, pids))


@pytest.mark.parametrize("delay_s", [0, 0.002, 0.01, 0.03])
async def test_cancellation_during_start_leaves_no_process(delay_s):
    existing_processes = set(psutil.Process().children(recursive=True))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(delay_s), await ManagedProcess.start(["sleep", "60"]) as process:
            await process.wait()
    await wait_until(lambda: set(psutil.Process().children(recursive=True)) <= existing_processes)


async def test_process_group_is_killed_if_the_subreaper_is_killed():
    process, (program_pid, child_pid, detached_pid) = await start_program()
    async with process:
        psutil.Process(program_pid).parent().kill()
        try:
            await wait_until(lambda: not is_process_running(program_pid) and not is_process_running(child_pid))
        finally:
            os.kill(detached_pid, signal.SIGKILL)


async def test_unread_output_does_not_block_closing():
    async with await ManagedProcess.start(["yes"], stdout=asyncio.subprocess.PIPE) as process:
        await process.wait(0.1)
    assert process.exit_code == 128 + signal.SIGKILL


async def test_program_gets_exactly_the_given_environment():
    env = {"PATH": os.defpath, "MODE": "fast"}
    async with await ManagedProcess.start(["env"], env=env, stdout=asyncio.subprocess.PIPE) as process:
        output = await process.stdout.read()
    assert output.decode().splitlines() == [f"PATH={os.defpath}", "MODE=fast"]


async def test_missing_program_raises_file_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        await ManagedProcess.start([str(tmp_path / "absent")])
