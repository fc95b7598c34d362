"""Long tool results with one fact in them, for tests of condensing."""

import random

WORDS = "the river bank held old stones under grey light while small boats passed slowly by green fields".split()  # noqa: SIM905
FACT = "The code of the Zanzibar vault is 48151."
KEYWORD = {"method": "keyword"}


def make_page(seed, sentence_count=60, fact=""):
    """Return `sentence_count` random sentences with `fact` in the middle."""
    rng = random.Random(seed)
    lines = [
        f"{' '.join(rng.choices(WORDS, k=10)).capitalize()}.{rng.choice([' ', ' ', chr(13) + chr(10)])}"
        for _ in range(sentence_count)
    ]
    lines.insert(sentence_count // 2, fact and f"{fact} ")
    return "".join(lines)


class PageReader:
    """An environment whose tool returns long pages. Page 1 contains `FACT`."""

    async def read(self, number: int, sentences: int = 60) -> str:
        return make_page(number, sentences, FACT * (number == 1))
