"""Tests of the viewer in Chromium, on episodes that the service generated."""

import os
import re

import numpy as np
import pytest
from playwright.async_api import expect

from rollout_client import write_groups
from rollout_client.types import TopLogprobs
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.store import tasks
from tests.support.agents import make_agent_class, make_user_message
from tests.support.harness import start_service
from tests.support.models import decode_ids, encode_text
from tests.support.scripted_chat_api import run_calculator_script, start_chat_api_service
from tests.support.viewer import (
    MARKUP,
    MULTIBYTE_TEXT,
    READ_TASK,
    LibraryEnvironment,
    open_browser_page,
    run_library_script,
    run_sample_tasks,
    start_viewer,
)

expect.set_options(timeout=30_000)


@pytest.fixture
async def harness():
    async with start_service(run_library_script(), {"library": LibraryEnvironment}, max_attempts=1) as harness:
        await run_sample_tasks(harness)
        yield harness


def locate_property(page, name):
    return page.locator(f".inspector dt:text-is('{name}') + dd")


async def expect_heading(page, text):
    await expect(page.locator("h1")).to_have_text(text)


async def assert_no_markup(page):
    await expect(page.get_by_text(MARKUP).first).to_be_attached()
    assert await page.locator("main script, main img, main b:not(:empty)").count() == 0
    assert await page.title() != "ran"


async def test_links_navigate_from_a_run_to_a_token(harness):
    group = (await harness.client.task("read")).group
    trajectory = next(trajectory for trajectory in group.trajectories if trajectory.reward == 1)
    segment = trajectory.segments[0]
    initial_info = await harness.client.info()
    async with open_browser_page() as page:
        await page.goto(harness.service.url)
        await page.get_by_role("link", name="test").click()
        await expect(page.locator(".tile", has_text="Mean reward")).to_contain_text("0.4over 5 episodes")
        await expect(page.locator(".dot").last).to_have_attribute("title", "v3: 0.5 over 2 episodes")
        await page.get_by_role("link", name="environment").click()
        await expect(page.locator("tbody tr")).to_have_count(1)
        await assert_no_markup(page)

        await page.get_by_label("Stop reason").select_option("answered")
        await page.get_by_label("Rewards differ").check()
        await expect(page.locator("tbody .name")).to_have_text(["4", "1"])
        await page.locator("tbody tr").last.get_by_text("Read.").click()
        await expect(page.locator(".comparison > section")).to_have_count(2)
        await expect(page.locator(".comparison")).to_contain_text("I do not know.")
        await expect(page.locator("[data-role=user]")).to_have_count(1)
        await assert_no_markup(page)
        await page.get_by_label(f"Compare trajectory {1 - trajectory.index}").uncheck()
        await expect(page.locator(".comparison")).not_to_contain_text("I do not know.")

        await page.locator(".comparison").get_by_role("link", name="Trajectory").click()
        await expect_heading(page, f"Trajectory {trajectory.index}")
        await expect(page.locator(".reasoning")).to_contain_text("I should look it up.")
        await expect(page.locator(".call dd")).to_have_text(['"markup"', '"missing"', '"long"'])
        await expect(page.locator("[data-error]")).to_contain_text(re.compile("raised.*no such book"))
        await expect(page.locator(".truncation-marker")).to_contain_text(
            f"{trajectory.turns[0].tool_calls[2].trimmed_chars} characters"
        )
        await assert_no_markup(page)

        await page.get_by_role("link", name="turn 1").click()
        await expect(locate_property(page, "Position")).to_have_text(str(trajectory.turns[1].start))
        assert "".join(await page.locator(".block").all_text_contents()) == decode_ids(segment.token_ids)
        last_turn = page.locator(".token-range").last
        await expect(last_turn.locator(".control.sampled")).to_have_text("<|im_end|>")
        await expect(last_turn.locator(".block")).to_contain_text(MULTIBYTE_TEXT)
        await assert_no_markup(page)
        await last_turn.get_by_text("🦜").click()
        position = trajectory.turns[1].end - 3
        await expect(locate_property(page, "ID")).to_have_text(str(segment.token_ids[position]))
        await expect(locate_property(page, "Bytes")).to_contain_text("9c")
        await expect(locate_property(page, "Mask")).to_have_text("1, trained")
        assert float(await locate_property(page, "Logprob").text_content()) == pytest.approx(
            segment.logprobs[position], abs=1e-3
        )

        await page.wait_for_url(re.compile(f"at={position}$"))
        await page.reload()
        await expect(page.locator(".selected")).to_have_text("🦜")
        await page.get_by_role("link", name="Timeline").click()
        await expect(page.locator("tbody tr").first).to_contain_text("read, read, read")
        await expect(page.locator(".waterfall .error")).to_have_attribute("title", re.compile(r"^read \(raised\)"))
    assert await harness.client.info() == initial_info


async def test_viewer_is_operable_by_keyboard_alone():
    keys = {"api_key": "the trainer's", "read_key": "open sesame"}
    async with (
        start_service(run_library_script(), {"library": LibraryEnvironment}, **keys) as harness,
        open_browser_page() as page,
    ):
        segment = (await harness.run_episode(**READ_TASK)).segments[0]

        async def press_keys(*keys):
            for key in keys:
                await page.keyboard.press(key)

        async def get_colors(selector, name="backgroundColor"):
            return set(await page.locator(selector).evaluate_all(f"all => all.map(n => getComputedStyle(n).{name})"))

        await page.goto(harness.service.url)
        await expect_heading(page, "This service requires an API key")
        await press_keys("x", "Enter")
        await expect(page.get_by_role("alert")).to_have_text("The service rejected that key.")
        await page.keyboard.type("open sesame\n")
        await expect_heading(page, "Runs")
        await press_keys("j", "Enter")
        await expect_heading(page, "test")
        await press_keys("2")
        await expect(page.get_by_role("status")).to_have_text("1 group")
        await press_keys("j", "Enter")
        await expect_heading(page, "Group 1")
        await press_keys("j", "j", "Enter")
        await expect_heading(page, "Trajectory 1")
        await press_keys("[")
        await expect_heading(page, "Trajectory 0")
        await press_keys("2")
        await expect(locate_property(page, "Part of")).to_have_text("turn 0")
        await press_keys("ArrowLeft")
        await expect(locate_property(page, "Mask")).to_have_text("0, context")
        await press_keys("Shift+ArrowRight", "Shift+ArrowRight")
        await expect(locate_property(page, "Part of")).to_have_text("turn 1")
        await press_keys("n")
        await expect(locate_property(page, "Position")).to_have_text(str(segment.logprobs.argmin()))

        mask_colors = await get_colors(".token.sampled")
        assert len(mask_colors) == 1 and not mask_colors & await get_colors(".token:not(.sampled)")
        await press_keys("l")
        assert len(await get_colors(".token.sampled")) > 5
        light_colors = await get_colors("html")
        await page.emulate_media(color_scheme="dark")
        assert await get_colors("html") != light_colors
        await press_keys("t")
        assert await get_colors("html") == light_colors
        await press_keys("u")
        await expect_heading(page, "Group 1")
        assert "sesame" not in page.url


async def test_overview_refreshes_when_a_group_finishes(harness):
    async with open_browser_page() as page:
        await page.goto(f"{harness.service.url}/#/test")
        await expect(page.locator(".tile strong").first).to_have_text("5")
        await harness.run_group(**READ_TASK | {"n": 1})
        await expect(page.locator(".tile strong").first).to_have_text("6")


async def test_pager_navigates_the_filtered_groups(harness):
    await harness.run_group(**READ_TASK | {"n": 1})
    async with open_browser_page() as page:
        await page.goto(f"{harness.service.url}/#/test/groups?status=ok&limit=2")
        for button, expected_seqs in (("Older", ["4", "2"]), ("Older", ["1"]), ("Newer", ["4", "2"])):
            await page.get_by_role("link", name=button).click()
            await expect(page.locator("tbody .name")).to_have_text(expected_seqs)


async def test_tokens_show_their_policy_version(harness):
    class VersionUpdatingEnvironment(LibraryEnvironment):
        async def read(self, title: str) -> str:
            """Read a book."""
            await harness.client.resume(4)
            return title

    harness.service.environments["library"] = EnvironmentSpec("library", VersionUpdatingEnvironment)
    await harness.run_group(**READ_TASK | {"n": 1})
    async with open_browser_page() as page:
        await page.goto(f"{harness.service.url}/#/test/groups/6/0?view=tokens&colour=version")
        await expect(page.locator(".legend")).to_have_text("v3v4")
        await page.locator(".token-range").last.locator(".token").first.click()
        await expect(locate_property(page, "Version")).to_have_text("4")


async def test_later_segment_links_to_its_first_differing_token(harness):
    first, second = (await harness.client.task("rerendered")).group.trajectories[0].segments
    shared_count = next(
        position for position, token in enumerate(first.token_ids) if token != second.token_ids[position]
    )
    async with open_browser_page() as page:
        await page.goto(f"{harness.service.url}/#/test/groups/4/0?view=tokens&segment=1")
        await expect(page.locator(".notice")).to_contain_text(
            re.compile(f"the chat template.*its first {shared_count} tokens")
        )
        await page.get_by_role("button", name="Go to the first differing token").click()
        await expect(locate_property(page, "ID")).to_have_text(str(second.token_ids[shared_count]))


async def test_invalid_routes_show_an_error_message(harness):
    async with open_browser_page() as page:
        for route, message in {
            "test/groups/3/0?view=tokens": "This trajectory has no tokens.",
            "test/groups/99": "has no group 99",
            "test/groups/1/7": "has no trajectory 7",
            "test/groups?status=best": "status: Input should be",
            "other": "there is no run named 'other'",
            "../policy": "Page not found.",
        }.items():
            await page.goto(f"{harness.service.url}/#/{route}")
            await expect(page.locator("main")).to_contain_text(message)


async def test_long_trajectory_renders_only_tokens_near_the_viewport(harness):
    harness.engine.script = lambda _: "One more line.\n" * 700
    segment = (await harness.run_episode()).segments[0]
    async with open_browser_page(viewport={"width": 1280, "height": 600}) as page:
        await page.goto(f"{harness.service.url}/#/test/groups/6/0?view=tokens&at=3000")
        await expect(page.locator(".selected")).to_be_in_viewport()
        await expect(locate_property(page, "ID")).to_have_text(str(segment.token_ids[3000]))
        assert await page.locator(".token").count() < len(segment.token_ids) / 2
        assert "".join(await page.locator(".block").all_text_contents()) == decode_ids(segment.token_ids)


async def test_file_is_viewed_without_a_model_from_a_temporary_store(harness, tmp_path):
    file = tmp_path / "my groups.jsonl"
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    groups = (await harness.client.pull(0)).groups
    write_groups(file, groups + groups[:1])
    content = file.read_bytes() + b'{"task_id": "cut sh'
    file.write_bytes(content)
    async with (
        start_viewer(file, env=os.environ | {"TMPDIR": str(temporary_directory)}) as process,
        open_browser_page() as page,
    ):
        await page.goto(process.url)
        await expect_heading(page, "my groups.jsonl")
        await expect(page.locator(".tile strong").first).to_have_text("6")
        await page.goto(f"{process.url}#/my-groups/groups/6/0?view=tokens")
        await expect(page.locator(".notice")).to_contain_text("--model")
        await expect(page.locator(".selected")).to_have_text(str(encode_text("<think>")[0]))
        assert list(temporary_directory.glob("rollout-view-*"))
    assert "line 7: not a group" in process.warnings and "add --model" in process.warnings
    assert (process.returncode, file.read_bytes(), list(temporary_directory.glob("rollout-view-*"))) == (0, content, [])


async def test_agent_conversations_are_rendered_separately():
    async def run_agent(generate):
        plan = await generate(make_user_message("Plan."))
        await generate(make_user_message("Look it up."))
        await generate(make_user_message("Plan."), plan, make_user_message("Go on."))

    async with open_browser_page() as page, start_service(envs={"agent": make_agent_class(run_agent)}) as harness:
        await harness.run_group(env="agent")
        await page.goto(f"{harness.service.url}/#/test/groups/1/0")
        await expect(page.locator(".conversation-title")).to_have_text(
            ["Conversation 0 · 2 turns", "Conversation 1 · 1 turn"]
        )
        await expect(page.locator(".message a")).to_contain_text(["turn 0", "turn 2", "turn 1"])
        await page.get_by_role("link", name="turn 1").click()
        await expect(page.locator(".notice")).to_contain_text("the agent started conversation 1")


async def test_chat_api_episode_is_rendered_without_tokens():
    async with start_chat_api_service(run_calculator_script) as harness, open_browser_page() as page:
        await harness.run_group("What is 12 * 7?", env="calculator", args={"answer": 84})
        await page.goto(f"{harness.service.url}/#/test/groups/1/0")
        await expect(page.locator(".notice")).to_contain_text("A chat API generated this group")
        await expect(page.locator(".message").last).to_have_text("assistantturn 1It is 84.")
        await page.get_by_role("link", name="Timeline").click()
        await expect(page.locator("tbody tr").first).to_contain_text("calculator")


async def test_inspector_shows_top_logprobs_and_hint_logprob(harness):
    group = (await harness.client.task("read")).group
    trajectory = group.trajectories[0]
    segment = trajectory.segments[0]
    sampled = segment.token_ids[segment.loss_mask == 1]
    ids = np.stack([sampled, np.full_like(sampled, encode_text(" cat")[0])], axis=1).ravel()
    segment.top = TopLogprobs(2, ids, np.log(np.tile(np.float32([0.75, 0.25]), len(sampled))))
    segment.hint_logprobs = -7 * segment.loss_mask.astype(np.float32)
    await harness.store.write(tasks.import_groups, "extra", [group])
    position = trajectory.turns[1].start
    async with open_browser_page() as page:
        await page.goto(f"{harness.service.url}/#/extra/groups/1/0?view=tokens&at={position}")
        await expect(page.locator(".candidates li")).to_have_text(
            [f"{decode_ids([segment.token_ids[position]])}75%", "␣cat25%"]
        )
        await expect(locate_property(page, "Hint logprob")).to_have_text("-7")
