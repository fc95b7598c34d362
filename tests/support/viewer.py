"""Sample tasks, a Chromium page and a `rollout view` process for the viewer's tests."""

import asyncio
import contextlib
import subprocess
import sys

from playwright.async_api import async_playwright

from rollout_service.testing import tool_call
from tests.support.programs import require_program

MARKUP = '<script>document.title = "ran"</script><img src=x onerror="document.title = \'ran\'"><b>bold</b>'
MULTIBYTE_TEXT = "Zoë 你好 🦜"


class LibraryEnvironment:
    """An environment whose tool returns markup, an error or a long text."""

    def reset(self, broken: bool = False, **_):
        if broken:
            raise RuntimeError(f"no library {MARKUP}")

    def read(self, title: str) -> str:
        """Read a book."""
        if title == "missing":
            raise LookupError("no such book")
        return MARKUP if title == "markup" else "word " * 2000

    def get_reward(self, messages):
        return {"right": float("Zoë" in messages[-1]["content"])}


def run_library_script():
    """Return a script: three tool calls and alternating answers for `Read.`, and a long text for `Ramble.`."""
    answers = [f"It says {MULTIBYTE_TEXT}.", "I do not know."]

    def script(turn):
        if "Ramble." in turn.text:
            return "and so on " * 50
        if "Read." in turn.text and turn.text.count("<|im_start|>assistant") == 1:
            calls = (tool_call("read", title=title) for title in ("markup", "missing", "long"))
            return "<think>I should look it up.</think>" + "\n".join(calls)  # Whitespace differs from the template's.
        answers.reverse()
        return answers[1]

    return script


READ_TASK = {"prompt": "Read.", "env": "library", "n": 2, "budget": {"max_tool_output_tokens": 100}}


async def run_sample_tasks(harness):
    """Run five groups in order: three at policy version 0, then two at version 3."""
    await harness.run_group(**READ_TASK, id="read", metadata={"note": MARKUP})
    await harness.run_group("Ramble.", id="ramble", env="library", budget={"max_turn_tokens": 8})
    await harness.run_group(MARKUP, id=f"broken {MARKUP}", env="library", args={"broken": True})
    await harness.client.resume(3)
    await harness.run_group(**READ_TASK, id="rerendered", context="rerender")
    await harness.run_group("100% plain", id="plain")


@contextlib.asynccontextmanager
async def open_browser_page(**options):
    """Yield a page, then assert that it logged no error or CSP violation and sent only same-host GET requests."""
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)
        page = await browser.new_page(**options)
        errors = []
        requests = []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda line: "Failed to load resource" in line.text or errors.append(line.text))
        page.on("request", lambda request: requests.append((request.method, request.url.split("/")[2])))
        yield page
        assert not errors, errors
        assert set(requests) == {("GET", page.url.split("/")[2])}
        await browser.close()


@contextlib.asynccontextmanager
async def start_viewer(file, *arguments, **options):
    """Yield a `rollout view` process with a `url`. On exit, send SIGTERM and store its stderr in `warnings`."""
    command = [sys.executable, "-m", "rollout_service", "view", file, "--no-browser", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            first_line = await asyncio.to_thread(process.stdout.readline)
            assert " at http://" in first_line, process.stderr.read()
            process.url = first_line.split()[3]
            yield process
        finally:
            process.terminate()
            process.warnings = process.communicate(timeout=30)[1]
