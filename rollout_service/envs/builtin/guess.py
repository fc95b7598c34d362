"""The `guess` environment: a multi-turn number guessing game."""

from rollout_client.types import Message

from . import make_example_call


def _make_prompt_message(low: int, high: int) -> Message:
    return {"role": "user", "content": f"Guess my number. It is between {low} and {high}."}


class Guess:
    """Find `secret` from higher/lower hints, for a reward of 1. `reset` returns the prompt."""

    def __init__(self) -> None:
        self.is_done = False
        self.preamble = [
            {"role": "system", "content": "Guess with the tool until you are right."},
            _make_prompt_message(1, 10),
            *make_example_call("guess", {"number": 5}, "Too low. Guess between 6 and 10."),
            *make_example_call("guess", {"number": 8}, "Too high. Guess between 6 and 7."),
            *make_example_call("guess", {"number": 7}, "Correct."),
            {"role": "assistant", "content": "It was 7."},
        ]

    async def reset(self, secret: int, low: int = 1, high: int = 10, **_: object) -> str:
        self._secret = int(secret)
        self._low = int(low)
        self._high = int(high)
        if not self._low <= self._secret <= self._high:
            raise ValueError(f"secret {secret} is not between low ({low}) and high ({high})")
        return str(_make_prompt_message(self._low, self._high)["content"])

    async def guess(self, number: int) -> str:
        """Guess the number, and learn whether it is too low or too high."""
        if number == self._secret:
            self.is_done = True
            return "Correct."
        if number < self._secret:
            self._low = max(self._low, number + 1)
        else:
            self._high = min(self._high, number - 1)
        return f"Too {'low' if number < self._secret else 'high'}. Guess between {self._low} and {self._high}."

    async def get_reward(self) -> float:
        return float(self.is_done)
