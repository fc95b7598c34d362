"""The standard workload: a 480-token prompt with one tool, then 128 sampled tokens and a 253-token result per turn."""

import itertools
import json
import random
import re
from pydoc_data.topics import topics

GROUP_SIZE = 8
SAMPLED_TOKEN_COUNT = 128
PROSE = " ".join(re.sub(r"[-=*+|~]{3,}", "", "\n".join(sorted(set(topics.values())))).split())
_search_counter = itertools.count()


def get_passage(index, char_count):
    """Return `char_count` characters of `PROSE`, from an offset that `index` determines."""
    start = (
        random.Random(index).randrange(len(PROSE) - char_count)
        if index < 0
        else index * 4099 % (len(PROSE) - char_count)
    )
    return PROSE[start : start + char_count]


class ManualSearchEnvironment:
    """An environment with one search tool, which returns a different passage on each call."""

    async def search(self, query: str) -> str:
        """Search the reference manual and return the best passage.

        Args:
            query: Words to look for.
        """
        index = next(_search_counter)
        return f"Passage {index}. {get_passage(index, 1040)}"

    async def get_reward(self) -> float:
        return 1.0


def make_task(index):
    """Return the task of the standard workload with this `index`."""
    system = {"role": "system", "content": "You research with care. Keep using the search tool until you can answer."}
    question = {"role": "user", "content": f"Question {index}. {get_passage(-1 - index, 1200)}"}
    return {"prompt": [system, question], "env": "search", "n": GROUP_SIZE}


def make_completions(tokenizer, is_final, count=200):
    """Return `count` lists of `SAMPLED_TOKEN_COUNT` token ids: reasoning, then a call or, if `is_final`, an answer."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    completions = []
    for index in range(count):
        query = " ".join(re.findall("[a-z]+", get_passage(index + 7, 200))[:10])
        call = json.dumps({"name": "search", "arguments": {"query": query}})
        content = "It is 42." if is_final else f"I will look it up.\n<tool_call>\n{call}\n</tool_call>"
        prefix_ids = encode("<think>\n")
        suffix_ids = encode(f"\n</think>\n\n{content}<|im_end|>")
        completions.append(
            prefix_ids
            + encode(get_passage(index, 2000))[: SAMPLED_TOKEN_COUNT - len(prefix_ids) - len(suffix_ids)]
            + suffix_ids
        )
    return completions
