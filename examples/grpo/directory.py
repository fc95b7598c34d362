"""An environment and its tasks: look up a person in a directory, then answer with the one requested fact."""

import random
import re
from typing import Any, ClassVar

NAMES = """Alice Ben Carla David Emma Frank Grace Henry Irene Jack Karen Leo Maria Nina Oscar Paul Rosa Sam Tina Victor
Wendy Adam Bella Chris Diana Eric Fiona George Hannah Ivan Julia Kevin Laura Mark Nora Oliver Peter Rachel Simon Tom
Anna Bruno Clara Daniel Elena Felix Gina Hugo Iris James Kate Louis Mona Neil Olga Philip Ruth Steve Vera Walter"""
VALUES_BY_FIELD = {
    "city": "Rome Paris London Berlin Madrid Tokyo Cairo Boston Dublin Vienna Moscow Sydney Delhi Chicago Athens",
    "job": "baker nurse pilot farmer teacher lawyer doctor painter driver singer chef judge dentist actor writer",
    "pet": "cat dog rabbit horse parrot turtle mouse snake goat duck frog pig lizard pony spider",
}
ALL_VALUES = {value.lower() for values in VALUES_BY_FIELD.values() for value in values.split()}


class Directory:
    """An environment with one tool, `find`, which returns a person's record."""

    preamble: ClassVar[list[dict[str, Any]]] = [
        {"role": "user", "content": "Look up Zoe's city."},
        {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"person": "Zoe"}}}]},
        {"role": "tool", "content": "pet: hamster, city: Oslo, job: tailor"},
        {"role": "assistant", "content": "Zoe's city is Oslo."},
    ]

    async def reset(self, person: str, record: list[str], answer: str) -> None:
        """Start an episode in which `find(person)` returns the lines of `record`, and `answer` is the correct value."""
        self._person = person
        self._record = record
        self._answer = answer
        self._person_was_found = False
        self._final_message = ""

    async def find(self, person: str) -> str:
        """Look a person up."""
        if person != self._person:
            return "Not found."
        self._person_was_found = True
        return ", ".join(self._record)

    async def respond(self, message: str) -> None:
        """Record the model's final `message`, and end the episode."""
        self._final_message = message

    async def get_reward(self) -> float:
        """Return 1 if the person was looked up and the final message has the correct value and no other, else 0."""
        mentioned_values = ALL_VALUES.intersection(re.findall(r"[a-z]+", self._final_message.lower()))
        return float(self._person_was_found and mentioned_values == {self._answer.lower()})


def make_tasks(count: int, seed: int, held_out: bool = False) -> list[dict[str, Any]]:
    """Return `count` random tasks, generated from `seed`.

    Training tasks use the first two thirds of the names and of each field's values. With `held_out`, the tasks use only
    the last third.
    """
    rng = random.Random(seed)

    def sample_word(text: str) -> str:
        words = text.split()
        split_index = len(words) * 2 // 3
        return rng.choice(words[split_index:] if held_out else words[:split_index])

    fields = list(VALUES_BY_FIELD)
    tasks = []
    for index in range(count):
        person = sample_word(NAMES)
        requested_field = fields[index % len(fields)]
        record = {field: sample_word(values) for field, values in VALUES_BY_FIELD.items()}
        lines = [f"{field}: {value}" for field, value in record.items()]
        task = {
            "id": f"row-{index}",
            "prompt": f"What is {person}'s {requested_field}?",
            "env": "directory",
            "args": {"person": person, "record": rng.sample(lines, len(lines)), "answer": record[requested_field]},
            "budget": {"max_turns": 2, "max_turn_tokens": 32},
        }
        tasks.append(task)
    return tasks
