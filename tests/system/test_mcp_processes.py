"""The processes of an MCP stdio server, when the service runs as the `rollout` command."""

import asyncio
import json
import sys

import pytest

from rollout_service.testing import ScriptedVllm
from tests.support.commands import start_service_process
from tests.support.models import SMOLLM, load_smollm
from tests.support.process_state import read_running_pids
from tests.support.servers import MCP_SERVER_COMMAND
from tests.support.waiting import wait_until

# Starts a child that starts a grandchild in a new session, records all three IDs, and then becomes the MCP server.
LAUNCHER_SCRIPT = """
sh -c 'setsid sleep 300 & echo $PPID $$ $! > pids; wait' < /dev/null > /dev/null &
exec "$@"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
async def test_grandchild_of_an_mcp_server_ends_when_the_service_is_killed(tmp_path):
    pid_file = tmp_path / "pids"
    command = ["sh", "-c", LAUNCHER_SCRIPT, "launcher", *MCP_SERVER_COMMAND]
    config = tmp_path / "config.toml"
    config.write_text(f'[env.tools]\ntarget = "mcp"\noptions = {{ shared = true, command = {json.dumps(command)} }}\n')

    def start_and_kill_service(engine_url):
        with start_service_process(tmp_path, "--model", SMOLLM, "--engine", engine_url, "--config", config) as service:
            running_pids = read_running_pids(pid_file)
            service.kill()
        return running_pids

    async with ScriptedVllm(load_smollm()) as engine:
        assert len(await asyncio.to_thread(start_and_kill_service, engine.url)) == 3
    await wait_until(lambda: not read_running_pids(pid_file))
