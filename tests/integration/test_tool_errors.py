"""Tool errors in a run's `stats`, in the summary of `rollout run` and in the log."""

from collections import Counter

from rollout_client.statistics import MAX_TOOL_ERROR_KEYS, GroupStatistics, add_tool_errors
from rollout_service.cli.run.summary import JobSummary
from tests.support.harness import start_service


class Catalog:
    """An environment with a tool that always raises, and one that raises on every second call."""

    call_count = 0

    def search(self):
        """Search the catalog."""
        raise NameError("qeury")

    def browse(self):
        """Browse the catalog."""
        self.call_count += 1
        if self.call_count % 2:
            raise ValueError("no such page")
        return "page"


def call_tools(turn):
    if "<tool_response>" in turn.text:
        return "Done."
    names = ("search", "browse", "browse", "invented")
    return "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>' for name in names)


async def test_tool_errors_are_counted_and_only_a_tool_that_always_fails_is_logged(caplog):
    async with start_service(call_tools, {"catalog": Catalog}) as harness:
        groups = await harness.client.rollout([{"env": "catalog", "prompt": "Find it.", "n": 20}] * 2)
        stats = (await harness.client.info()).stats
    assert {name: count for name, count in stats.items() if name.startswith("tool_errors/")} == {
        "tool_errors/search/raised": 40,
        "tool_errors/browse/raised": 40,
        "tool_errors/other/unknown_tool": 40,
    }
    summary = JobSummary(1, 1.0)
    summary.add_group(groups[0])
    assert "tool errors   20 search/raised, 20 browse/raised, 20 other/unknown_tool" in summary.format_lines()
    warnings = [message for message in caplog.messages if "all failed" in message]
    assert len(warnings) == 1 and "20 calls of tool search in environment catalog" in warnings[0]


def test_number_of_tool_error_keys_is_bounded():
    totals = Counter()
    for index in range(300):
        add_tool_errors(totals, GroupStatistics(tool_errors=Counter({(f"tool{index}", "raised"): 1})))
    assert (len(totals), totals.total(), totals["other/raised"]) == (MAX_TOOL_ERROR_KEYS + 1, 300, 200)
