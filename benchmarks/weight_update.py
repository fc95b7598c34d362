"""How long a real vLLM gets no requests during `resume(weights=...)`, beside the bare reload of the same checkpoint.

The server must serve `--model` in dev mode, on this machine.
"""

import argparse
import asyncio
import math
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from rollout_client import AsyncClient
from rollout_service.app import Service
from rollout_service.settings import Settings

TASK = {"prompt": "Tell me a very long story.", "budget": {"max_turn_tokens": 1000}}


class IdleTimer:
    """Wraps an engine's `generate`, to time the gap between the first aborted response and the next request."""

    def __init__(self, engine):
        self._generate = engine.generate
        self.reset()

    def reset(self):
        self.first_abort_time = math.inf
        self.first_request_time = math.inf

    async def generate(self, *arguments):
        if self.first_abort_time < math.inf:
            self.first_request_time = min(self.first_request_time, time.perf_counter())
        output = await self._generate(*arguments)
        if output.finish_reason == "abort":
            self.first_abort_time = min(self.first_abort_time, time.perf_counter())
        return output


async def measure_bare_reload(url, directory):
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(directory)}}
        start_time = time.perf_counter()
        for path, body in (("/pause?mode=keep", None), ("/collective_rpc", reload), ("/resume", None)):
            (await http.post(path, json=body)).raise_for_status()
        return time.perf_counter() - start_time


async def measure_update(client, timer, version, directory, episode_count):
    """Return the idle time and the duration of one update, with `episode_count` generations in flight."""
    await client.submit([TASK | {"n": episode_count}])
    while (await client.policy()).in_flight < episode_count:
        await asyncio.sleep(0.01)
    await asyncio.sleep(1)
    timer.reset()
    start_time = time.perf_counter()
    await client.resume(version, weights=directory)
    call_s = time.perf_counter() - start_time
    async with asyncio.timeout(60):  # No request follows if all generations ended before the update.
        while timer.first_request_time == math.inf:
            await asyncio.sleep(0.01)
    await client.cancel()
    await asyncio.sleep(1)
    return timer.first_request_time - timer.first_abort_time, call_s


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the URL of the vLLM server")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=7, help="the number of updates, and of bare reloads")
    parser.add_argument("--episodes", type=int, default=8, help="the generations in flight at each update")
    options = parser.parse_args()
    source = options.model
    if not Path(source).is_dir():
        source = snapshot_download(options.model, allow_patterns=["config.json", "*.safetensors", "*.index.json"])
    with tempfile.TemporaryDirectory() as root:
        directory = shutil.copytree(source, Path(root, "checkpoint"))
        settings = Settings(
            model=options.model,
            engine=[options.url],
            store=f"sqlite:///{root}/db",
            port=0,
            weights_root=root,
            drain_s=0,
        )
        service = Service(settings)
        async with service.running(), AsyncClient(service.url) as client:
            await service.wait_until_ready()
            await client.resume(1, weights=directory)
            engine = service.backend.pool.handles[0].engine
            timer = IdleTimer(engine)
            engine.generate = timer.generate
            rows = []
            for version in range(2, options.updates + 2):
                bare_s = await measure_bare_reload(options.url, directory)
                rows.append((bare_s, *await measure_update(client, timer, version, directory, options.episodes)))
    print("| Bare reload, s | Engine idle, s | Whole `resume` call, s |\n|---|---|---|")
    print(f"| {' | '.join(f'{statistics.median(column):.3f}' for column in zip(*rows, strict=True))} |")


if __name__ == "__main__":
    asyncio.run(main())
