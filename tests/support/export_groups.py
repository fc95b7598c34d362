"""Environments and groups for the tests of `rollout export`."""

from rollout_service.envs import Feedback
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.long_pages import KEYWORD, PageReader
from tests.support.models import load_qwen_template


class ExportShop:
    """Has two tools with different parameters. Its reward is `1 / reward`, so a `reward` of 0 fails the episode."""

    def reset(self, reward=1.0, inline=False):
        self.reward = reward
        self.inline = inline

    def buy(self, item: str) -> str:
        return f"Sold: {item} (茶)."

    def count(self, number: int) -> str:
        return "Counted."

    def respond(self, message):
        return Feedback(" Observed.", inline=True) if self.inline else None

    def is_done(self):
        return self.inline

    def get_reward(self):
        return 1 / self.reward


EXPORT_ENVIRONMENTS = {"shop": ExportShop, "reader": PageReader}
SHOP_SCRIPT = make_script(tool_call("buy", item="tea"), tool_call("count", number=2), "Done.")
_FEW_SHOT_PROMPT = [
    {"role": "user", "content": "Say hi."},
    {"role": "assistant", "content": "An example."},
    {"role": "user", "content": "Again."},
]


def _read_pages_then_extract(turn):
    turn_number = turn.text.count("<|im_start|>assistant")
    if turn_number <= 6:
        return tool_call("read", number=turn_number, sentences=40)
    return tool_call("extract_condensed", block=1) if turn_number == 7 else "Done."


async def generate_export_groups():
    """Return three groups: one with tool calls, one with condensed results, and one with a few-shot prompt."""
    async with start_service(SHOP_SCRIPT, EXPORT_ENVIRONMENTS, model=load_qwen_template("qwen2_5")) as harness:
        shop_group = await harness.run_group(env="shop")
        harness.engine.script = _read_pages_then_extract
        budget = {"max_context_tokens": 2000, "max_turn_tokens": 100}
        condensed_group = await harness.run_group(env="reader", condense=KEYWORD, budget=budget)
        harness.engine.script = lambda _: "Hi."
        return [shop_group, condensed_group, await harness.run_group(_FEW_SHOT_PROMPT)]
