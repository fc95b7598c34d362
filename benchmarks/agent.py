"""Measures the service's CPU time per turn on the standard workload, with its tool loop and with an external agent.

The agents of all episodes run in one separate process. They use no SDK, which leaves more CPU time for the service.
"""

import argparse
import asyncio
import json
import socket
import statistics
import sys
import tempfile
from pathlib import Path

import aiohttp
import psutil
import uvloop

from rollout_client import Client
from rollout_service.envs.spec import EnvironmentSpec
from tests.support.saved_tokenizer import save_tokenizer

from . import workload
from .processes import start_module

DRIVERS = {
    "Tool loop": {"env": "search"},
    "Chat Completions": {"env": "relay", "args": {"api_format": "chat"}},
    "Chat Completions, streamed": {"env": "relay", "args": {"api_format": "stream"}},
    "Messages": {"env": "relay", "args": {"api_format": "messages"}},
    "Chat Completions, isolated": {"env": "isolated", "args": {"api_format": "chat"}},
}


class RelayEnvironment:
    """Sends its endpoint to the agent process, and waits until that process closes the connection."""

    async def reset(self, api_format, port):
        self.api_format = api_format
        self.port = port

    async def run(self, endpoint):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(
            json.dumps([self.api_format, endpoint.base_url, endpoint.api_key, endpoint.messages]).encode() + b"\n"
        )
        await reader.read()
        writer.close()

    async def get_reward(self):
        return 1.0


async def run_chat_agent(post, messages, tools, stream):
    """Run one episode through the Chat Completions API."""
    while True:
        text = await post("/chat/completions", {"messages": messages, "tools": tools, "stream": stream})
        if stream:
            chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
            message = {name: value for chunk in chunks for name, value in chunk["choices"][0]["delta"].items()}
        else:
            message = json.loads(text)["choices"][0]["message"]
        if "tool_calls" not in message:
            return
        passage = await workload.ManualSearchEnvironment().search("")
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": passage}]


async def run_messages_agent(post, messages, tools):
    """Run one episode through the Anthropic Messages API."""
    tools = [tool["function"] | {"input_schema": tool["function"]["parameters"]} for tool in tools]
    body = {
        "system": messages.pop(0)["content"],
        "messages": messages,
        "tools": tools,
        "thinking": {"type": "adaptive"},
    }
    while True:
        message = json.loads(await post("/messages", body))
        if message["stop_reason"] != "tool_use":
            return
        passage = await workload.ManualSearchEnvironment().search("")
        result = {"type": "tool_result", "tool_use_id": message["content"][-1]["id"], "content": passage}
        messages += [{"role": "assistant", "content": message["content"]}, {"role": "user", "content": [result]}]


async def serve_agents():
    """Print a port, then run one agent per connection to it until stdin closes."""
    tools = EnvironmentSpec("search", workload.ManualSearchEnvironment).schemas

    async def handle_connection(reader, writer):
        api_format, url, api_key, messages = json.loads(await reader.readline())
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {api_key}"}, raise_for_status=True) as http:

            async def post(path, body):
                async with http.post(url + path, json=body) as response:
                    return (await response.read()).decode()

            try:
                await (
                    run_messages_agent(post, messages, tools)
                    if api_format == "messages"
                    else run_chat_agent(post, messages, tools, api_format == "stream")
                )
            finally:
                writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0, backlog=4096) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)  # Returns when the benchmark exits.


def measure_batch(client, service, fields, episode_count, turn_count):
    """Run one batch of tasks with `fields`, and return the CPU milliseconds per turn of the service's main process."""
    start_cpu_s = sum(service.cpu_times()[:2])
    groups = client.rollout(
        [workload.make_task(index) | fields for index in range(episode_count // workload.GROUP_SIZE)]
    )
    cpu_s = sum(service.cpu_times()[:2]) - start_cpu_s
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        assert (trajectory.stop_reason, len(trajectory.segments)) == ("answered", 1), trajectory.error
        assert trajectory.segments[0].loss_mask.sum() == workload.SAMPLED_TOKEN_COUNT * turn_count
    return 1000 * cpu_s / (episode_count * turn_count)


def measure_drivers(directory, turn_count, episode_count, repeat_count):
    """Return the median CPU milliseconds per turn for each of `DRIVERS`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = Path(directory, "config.toml")
    relay = 'target = "benchmarks.agent:RelayEnvironment"'
    config.write_text(f"[env.relay]\n{relay}\nisolated = false\n[env.isolated]\n{relay}\n")
    with (
        start_module("benchmarks.engine", directory, turn_count, episode_count) as engine,
        start_module(__spec__.name, "--agents") as agents,
    ):
        options = [
            "--model",
            directory,
            "--engine",
            engine.stdout.readline().strip(),
            "--port",
            port,
            "--config",
            config,
        ]
        options += [
            "--env",
            "search=benchmarks.workload:ManualSearchEnvironment",
            "--store",
            f"sqlite:///{directory}/agents.db",
        ]
        relay_args = {"port": int(agents.stdout.readline())}
        drivers = {
            name: fields | {"args": fields["args"] | relay_args} if "args" in fields else fields
            for name, fields in DRIVERS.items()
        }
        with start_module("rollout_service", "serve", *options) as child, Client(f"http://127.0.0.1:{port}") as client:
            service = psutil.Process(child.pid)
            # Drivers alternate, so that drift in machine speed affects them equally. Round 0 is a warm-up.
            rounds = [
                {
                    name: measure_batch(client, service, fields, episode_count, turn_count)
                    for name, fields in drivers.items()
                }
                for _ in range(repeat_count + 1)
            ]
    return {name: statistics.median(results[name] for results in rounds[1:]) for name in drivers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=8, help="turns per episode")
    parser.add_argument("--episodes", type=int, default=512, help="concurrent episodes, a multiple of 8")
    parser.add_argument("--repeats", type=int, default=3, help="measured rounds")
    parser.add_argument("--agents", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.agents:
        uvloop.run(serve_agents())
        return
    with tempfile.TemporaryDirectory() as directory:
        save_tokenizer(directory)
        cpu_ms_by_driver = measure_drivers(directory, options.turns, options.episodes, options.repeats)
    print("| Driver | CPU ms per turn | Overhead |\n|---|---|---|")
    for name, milliseconds in cpu_ms_by_driver.items():
        print(f"| {name} | {milliseconds:.2f} | {milliseconds - cpu_ms_by_driver['Tool loop']:.2f} |")


if __name__ == "__main__":
    main()
