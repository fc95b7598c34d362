"""The environments and the engine script that the adapter tests use."""

import itertools

from rollout_service.testing import tool_call

_toss_results = itertools.cycle(["Heads.", "Tails."])


def generate_coin_completion(turn):
    """Call `toss`, then answer heads and tails alternately. If the prompt contains "forever", never stop calling it."""
    if "forever" in turn.text or "<tool_response>" not in turn.text:
        return tool_call("toss")
    return f"<think>\nIt fell.\n</think>\n\n{next(_toss_results)}"


class CoinTossEnvironment:
    """The reward is `answer`, plus 0.5 for heads. With `ask_again`, one more user message follows the first answer."""

    def reset(self, answer: float, ask_again: bool = False):
        self._answer = answer
        self._ask_again = ask_again

    def toss(self) -> str:
        """Toss the coin."""
        return "It spins, and falls."

    def respond(self, message):
        if not self._ask_again:
            return None
        self._ask_again = False
        return "Are you sure?"

    def get_reward(self, messages):
        return {"answer": self._answer, "heads": 0.5 * (messages[-1]["content"] == "Heads.")}


class LengthRewardEnvironment:
    """For a model with random weights. The reward is in [answer, answer + 1), and grows with the output's length."""

    def reset(self, answer: float):
        self._answer = answer
        self._character_count = 0

    def respond(self, message):
        self._character_count += len(message)
        return "Again."

    def get_reward(self):
        return self._answer + self._character_count / (self._character_count + 50)
