"""Workloads that exceed a small KV cache. The benchmark on vLLM and the simulation run the same episodes."""

import random
from typing import NamedTuple


class ScriptedToolCall(NamedTuple):
    """The latency of a tool call, and the tokens that its result adds to the context."""

    latency_s: float
    result_tokens: int


class EpisodeScript(NamedTuple):
    """One episode. Each turn samples `sampled_tokens` tokens, and a tool call follows every turn but the last."""

    group_index: int
    prompt_tokens: int
    sampled_tokens: int
    tool_calls: list[ScriptedToolCall]


def make_steady_script(rng, index):
    """Return an episode with seven tool calls of equal result length."""
    return EpisodeScript(index, 200, 16, [ScriptedToolCall(rng.expovariate(1 / 0.5), 160) for _ in range(7)])


def make_long_tailed_script(rng, index):
    """Return an episode of a group of four. Most make one to three tool calls, and a few make seven."""
    call_count = min(7, int(rng.paretovariate(1.0)) + rng.randrange(2))
    tool_calls = [ScriptedToolCall(rng.expovariate(1 / 0.2), rng.choice([60, 120, 230])) for _ in range(call_count)]
    return EpisodeScript(index // 4, 300, 8, tool_calls)


def make_slow_tools_script(rng, index):
    """Return an episode with three tool calls of several seconds each."""
    return EpisodeScript(index, 400, 8, [ScriptedToolCall(rng.uniform(2, 6), 160) for _ in range(3)])


WORKLOADS = {
    "steady": (make_steady_script, 32),
    "long-tailed": (make_long_tailed_script, 48),
    "slow-tools": (make_slow_tools_script, 24),
}
"""For each workload, its script factory and its default episode count."""


def make_scripts(workload, episode_count=None, seed=0):
    """Return `episode_count` scripts of `workload`, or its default count."""
    make_script, default_count = WORKLOADS[workload]
    rng = random.Random(seed)
    return [make_script(rng, index) for index in range(episode_count or default_count)]
