"""Runs the demo: a service and a client in one process, which communicate over HTTP."""

import logging
import tempfile
import time

from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from rollout_client import AsyncClient, Group, Segment

from ...app import Service
from ...chat import Tokenizer
from ...envs.builtin.calculator import make_sample_tasks
from ...settings import load_settings
from ..process import run_service

_TRAINED_STYLE = "bold green"


def run_demo(model: str, task_count: int) -> None:
    """Run `task_count` calculator tasks and one guessing task on `model`, and print each group."""
    console = Console(highlight=False)
    console.print(f"Loading {model} into the embedded engine...", markup=False)
    guess_task = {"env": "guess", "args": {"secret": 3}}
    tasks = [
        task
        | {"n": 4, "sampling": {"temperature": 0.7, "seed": seed}, "budget": {"max_turns": 4, "max_turn_tokens": 64}}
        for seed, task in enumerate([*make_sample_tasks(task_count), guess_task])
    ]

    async def run_and_print_tasks(service: Service) -> None:
        assert service.model
        await service.wait_until_ready()
        start_time = time.monotonic()
        api_key = service.settings.api_key
        async with AsyncClient(service.url, "demo", api_key=api_key.get_secret_value() if api_key else None) as client:
            await client.submit(tasks)
            await client.close_run()
            console.print(f"Submitted {len(tasks)} tasks, n=4. [{_TRAINED_STYLE}]Green[/] tokens are trained (mask 1).")
            async for group in client.stream():
                console.print(_render_group(group, service.model.tokenizer))
            stats = (await client.info()).stats
        console.print(
            f"{stats['trajectories']:.0f} episodes, {stats['turns']:.0f} turns and {stats['sampled_tokens']:.0f} "
            f"sampled tokens in {time.monotonic() - start_time:.0f} s. Mean reward {stats.get('reward_mean', 0):.2f}."
        )

    with tempfile.TemporaryDirectory() as directory:
        options = {"model": model, "engine": ["local"], "store": f"sqlite:///{directory}/demo.db", "drain_s": 0}
        run_service(
            load_settings(None, options | {"host": "127.0.0.1", "port": 0}), run_and_print_tasks, logging.WARNING
        )


def _render_group(group: Group, tokenizer: Tokenizer) -> Panel:
    """Render the rewards of `group` and the last segment of its highest-reward trajectory."""
    successful = [trajectory for trajectory in group.trajectories if trajectory.status == "ok"]
    if not successful:
        return Panel(Text(str(group.error)), title=f"group {group.seq}: {group.status}", title_align="left")
    best_trajectory = max(successful, key=lambda trajectory: trajectory.reward or 0)
    question = next(message["content"] for message in reversed(best_trajectory.messages) if message["role"] == "user")
    rewards = " ".join(f"{trajectory.reward:g}" for trajectory in successful)
    advantages = " ".join(f"{trajectory.advantage:+.2f}" for trajectory in successful)
    return Panel(
        _render_segment(best_trajectory.segments[-1], tokenizer),
        title=Text(f"group {group.seq}: {question}"),
        subtitle=f"{best_trajectory.stop_reason}; rewards {rewards}; advantages {advantages}",
        title_align="left",
        subtitle_align="left",
    )


def _render_segment(segment: Segment, tokenizer: Tokenizer) -> Text:
    """Render the tokens of `segment` that follow its prompt, highlighting the trained ones."""
    text = Text(f"[{segment.prompt_length} prompt tokens]\n", "dim")
    position = segment.prompt_length
    for span in segment.versions:
        text.append(tokenizer.decode(segment.token_ids[position : span.start].tolist()))
        text.append(tokenizer.decode(segment.token_ids[span.start : span.end].tolist()), f"not dim {_TRAINED_STYLE}")
        position = span.end
    return text
