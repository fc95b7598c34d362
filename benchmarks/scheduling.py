"""Compares the scheduler with fixed limits and TRL's limit on vLLM with a small KV cache, in episodes per minute."""

import argparse
import asyncio
import dataclasses
import random
import statistics
import tempfile
import time
from unittest import mock

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from rollout_client import AsyncClient
from rollout_service.app import Service
from rollout_service.chat import ChatModel
from rollout_service.engines import factory
from rollout_service.engines.vllm.client import VllmEngine
from rollout_service.envs import Feedback
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.settings import Settings
from tests.support.adaptive_limit import AdaptiveLimit
from tests.support.scheduling_workloads import WORKLOADS, make_scripts

SINGLE_TOKEN_WORDS = [" the", " of", " and", " river", " stone", " light", " small", " field", " time", " water"]
TEMPLATE_TOKENS = 30
NAMED_LIMITS = {"default": None, "adaptive": "adaptive", "all": 10**6}


class FixedLengthEngine(VllmEngine):
    """Samples exactly `max_tokens` tokens in every turn, and reports the turn as complete."""

    def _get_request_fields(self, request):
        return super()._get_request_fields(request) | {"ignore_eos": True, "stop_token_ids": []}

    async def generate(self, request, policy, rank=None):
        return dataclasses.replace(await super().generate(request, policy, rank), finish_reason="stop")


def make_random_text(token_count):
    return "".join(random.choices(SINGLE_TOKEN_WORDS, k=token_count))


def make_environment(scripts):
    """Return an environment in which each episode follows one of the `scripts` of its group."""
    unused_scripts = list(scripts)

    class WorkloadEnvironment:
        async def reset(self, group_index):
            script = next(script for script in unused_scripts if script.group_index == group_index)
            unused_scripts.remove(script)
            self._tool_calls = list(script.tool_calls)

        async def respond(self, message):
            if not self._tool_calls:
                return None
            tool_call = self._tool_calls.pop(0)
            await asyncio.sleep(tool_call.latency_s)
            return Feedback(make_random_text(tool_call.result_tokens), inline=True)

    return EnvironmentSpec("scripted", WorkloadEnvironment)


def make_tasks(scripts):
    """Return one task for each group of `scripts`."""
    return [
        {
            "prompt": make_random_text(script.prompt_tokens - TEMPLATE_TOKENS),
            "env": "scripted",
            "args": {"group_index": group_index},
            "n": sum(other.group_index == group_index for other in scripts),
            "budget": {"max_turn_tokens": script.sampled_tokens},
        }
        for group_index, script in {script.group_index: script for script in scripts}.items()
    ]


async def fetch_metrics(http):
    """Return vLLM's metrics by name, without the prefix `vllm:`."""
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples}


async def run_adaptive_limit_loop(service, http, episode_count):
    """Set the episode limit of `service` by TRL's rule, until cancelled."""
    (cache,) = service.backend.scheduler.caches
    info = service.backend.pool.info
    rule = AdaptiveLimit(info.caches[0].block_count * info.caches[0].block_tokens, info.context_length)
    while True:
        cache.set_capacity(rule.limit)
        await asyncio.sleep(rule.poll_interval_s)
        metrics = await fetch_metrics(http)
        finished_count = episode_count - service.dispatcher.episode_count
        rule.update_limit(
            metrics["kv_cache_usage_perc"], metrics["num_requests_waiting"], len(cache.episodes), finished_count
        )


async def measure_throughput(model, url, workload, limit):
    """Return the episodes per minute of `workload`. A new store gives a new cache salt, so no prefix is cached."""
    scripts = make_scripts(workload)
    tasks = make_tasks(scripts)
    with tempfile.TemporaryDirectory() as directory, mock.patch.object(factory, "VllmEngine", FixedLengthEngine):
        settings = Settings(
            model="given",
            engine=[url],
            store=f"sqlite:///{directory}/db",
            port=0,
            episodes_per_engine=1 if limit == "adaptive" else limit,
        )
        service = Service(settings, model)
        async with service.running(), AsyncClient(service.url) as client, httpx.AsyncClient(base_url=url) as http:
            service.environments["scripted"] = make_environment(scripts)
            await service.wait_until_ready()
            metrics_before = await fetch_metrics(http)
            start_time = time.perf_counter()
            limit_task = None
            if limit == "adaptive":
                limit_task = asyncio.create_task(run_adaptive_limit_loop(service, http, len(scripts)))
            groups = await client.rollout(tasks)
            duration_s = time.perf_counter() - start_time
            metrics_after = await fetch_metrics(http)
            if limit_task:
                limit_task.cancel()
    turn_count = sum(len(trajectory.turns) for group in groups for trajectory in group.trajectories)
    assert turn_count == sum(len(script.tool_calls) + 1 for script in scripts)
    prompt_tokens = metrics_after["prompt_tokens_total"] - metrics_before["prompt_tokens_total"]
    cached_tokens = metrics_after["prompt_tokens_cached_total"] - metrics_before["prompt_tokens_cached_total"]
    print(
        f"{workload}, limit {limit or 'default'}: {duration_s:.1f} s, "
        f"{prompt_tokens - cached_tokens:.0f} of {prompt_tokens:.0f} prompt tokens computed",
        flush=True,
    )
    return 60 * len(scripts) / duration_s


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="the URL of a vLLM with a cache of 12,288 tokens and a context of 2,048")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that vLLM serves")
    parser.add_argument("--workload", choices=WORKLOADS, default="steady", help="the episodes to run")
    parser.add_argument(
        "--limits",
        nargs="+",
        default=["default", "adaptive", "all", "6", "8", "10", "12", "16"],
        help="episode limits to compare: a number, default (KV-aware), adaptive (TRL's rule) or all (unlimited)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs per limit; the median is reported")
    options = parser.parse_args()
    model = ChatModel.load(options.model)
    rates = {name: [] for name in options.limits}
    for _ in range(options.repeats):
        for name in rates:
            limit = int(name) if name.isdigit() else NAMED_LIMITS[name]
            rates[name].append(await measure_throughput(model, options.engine, options.workload, limit))
    print("Episodes per minute:", {name: round(statistics.median(values), 1) for name, values in rates.items()})


if __name__ == "__main__":
    uvloop.run(main())
