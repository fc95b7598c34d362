"""Measure how long the viewer takes to render a run of 100,000 groups and a trajectory of 128k tokens, in Chromium."""

import asyncio
import statistics
from pathlib import Path

from msgspec.structs import replace

from rollout_service.store import tasks
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.harness import start_service
from tests.support.models import load_qwen_template
from tests.support.viewer import open_browser_page

GROUP_COUNT = 100_000
VERSION_COUNT = 1000
CONTEXT_LENGTH = 2**17
TEXT = Path(asyncio.base_events.__file__).read_text(encoding="utf-8")
# Each measurement lasts from the URL change or the key press until the browser has painted.
_WAIT_FOR_PAINT = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
_TIMING_TEMPLATE = (
    f"async (argument) => {{ const start = performance.now(); %s {_WAIT_FOR_PAINT} return performance.now() - start; }}"
)
_NAVIGATE = _TIMING_TEMPLATE % (
    "location.hash = argument;"
    "await new Promise((done) => document.querySelector('main').addEventListener('rendered', done, {once: true}));"
)
_PRESS_KEY = (
    _TIMING_TEMPLATE % "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: argument, bubbles: true}));"
)


class ReaderEnvironment:
    """An environment whose tool returns a long text."""

    async def read(self) -> str:
        """Read on."""
        return TEXT[:5000]


def copy_group(group, index):
    """Return a copy of `group` whose task ID, policy version and reward are derived from `index`."""
    trajectory = group.trajectories[0]
    version = index * VERSION_COUNT // GROUP_COUNT
    segment = replace(trajectory.segments[0], versions=[replace(trajectory.segments[0].versions[0], version=version)])
    trajectory = replace(trajectory, segments=[segment], reward=index * 7919 % 100 / 100)
    return replace(group, task_id=f"task-{index}", trajectories=[trajectory])


async def main():
    """Create the runs, and print the median rendering time of each view."""
    async with (
        ScriptedVllm(load_qwen_template(), context_length=CONTEXT_LENGTH) as engine,
        start_service(envs={"reader": ReaderEnvironment}, engine=engine) as harness,
    ):
        small_group = await harness.run_group(
            "What is the longest river that flows through more than three countries? " * 3
        )
        for start in range(0, GROUP_COUNT, 5000):
            copies = [copy_group(small_group, index) for index in range(start, start + 5000)]
            await harness.store.write(tasks.import_groups, "many", copies)
        engine.script = lambda _: f"<think>\n{TEXT[9000:13000]}\n</think>\n\n{tool_call('read')}"
        long_trajectory = await harness.run_episode(env="reader", budget={"max_turns": 200})
        segment = long_trajectory.segments[0]
        print(f"{len(segment.token_ids):,} tokens, {segment.loss_mask.sum():,} sampled")

        async with open_browser_page(viewport={"width": 1360, "height": 860}) as page:
            await page.goto(harness.service.url)
            for name, script, argument in [
                ("overview", _NAVIGATE, "#/many"),
                ("newest groups", _NAVIGATE, "#/many/groups"),
                ("filtered old groups", _NAVIGATE, "#/many/groups?ending=answered&min_reward=0.9&before=2000"),
                ("search without a match", _NAVIGATE, "#/many/groups?search=zebra"),
                ("group", _NAVIGATE, "#/test/groups/2"),
                ("conversation", _NAVIGATE, "#/test/groups/2/0"),
                ("timeline", _NAVIGATE, "#/test/groups/2/0?view=timeline"),
                ("tokens", _NAVIGATE, "#/test/groups/2/0?view=tokens&at=100000"),
                ("jump to a token", _PRESS_KEY, "n"),
            ]:
                durations_ms = []
                for _ in range(5):
                    if script is _NAVIGATE:
                        await page.evaluate(_NAVIGATE, "#/test")
                    durations_ms.append(await page.evaluate(script, argument))
                assert not await page.get_by_role("alert").count()
                print(f"{name}: {statistics.median(durations_ms):.0f} ms", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
