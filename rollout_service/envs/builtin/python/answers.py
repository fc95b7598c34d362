"""Finds the final answer in a text, and rewrites the notations that math-verify misreads."""

import re
from decimal import Decimal

_BOX_PATTERN = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])(?!\s*\{\s*\})\s*")
_BRACE_PATTERN = re.compile(r"\\.|[{}]", re.DOTALL)
# GSM8K's solutions end with this marker. A Markdown heading has words after it instead of a number.
_GSM8K_MARKER = "####"
_GSM8K_NUMBER_PATTERN = re.compile(r"[-+$\\]*\.?\d[\d,./eE+-]*%?")
_EXPONENT_PATTERN = re.compile(r"(?<![\d.^_])(?:\d+(?:\.\d*)?|\.\d+)[eE][+-]?\d{1,3}(?!\d|\.\d)")
_EULER_SUM_PATTERN = re.compile(r"[1-9]\d*e[+-][1-9]\d*")
_CLOCK_TIME_PATTERN = re.compile(r"(?<![\d:.])\d{1,2}:[0-5]\d(?::[0-5]\d)?(?!\d|:|\.\d)")
_MERIDIEM_PATTERN = re.compile(r"(?<![a-z])([ap])\.?m(?![a-z])")
_SPACING_PATTERN = re.compile(r"\\[!,;: ]|\\text|[\s{}~]")
# Matches a gold answer that is one word. A run of typical variable names, such as xy, is not a word.
_WORD_PATTERN = re.compile(r"(?:\$|\\text\{)*(?![abckmnpqrxyz]+\b)([a-z]{2,})[}$]*", re.IGNORECASE)


def find_marked_answer(text: str) -> str | None:
    """Return the content of the last non-empty box in `text`, or else the number after a final `####`.

    Return "" if the last box is not closed, and None if `text` marks no answer.
    """
    boxes = list(_BOX_PATTERN.finditer(text))
    if boxes:
        return _read_argument(text[boxes[-1].end() :]).strip()
    _, marker, number = text.rpartition(_GSM8K_MARKER)
    return number.strip() if marker and _GSM8K_NUMBER_PATTERN.fullmatch(number.strip()) else None


def normalize_latex(text: str) -> str:
    """Rewrite the parts of the marked answer `text` that math-verify would parse only partly, or not at all."""
    text = text.replace(r"\$", "").replace("$", "")
    text = re.sub(r"(?<=\d)\.(?=\s*/)", "", text)  # As in 1./3.
    return re.sub(r"(?<!\\)E(?=_)", r"\\Xi", text)  # Its grammar reserves E for exponents, so E_1 is renamed.


def expand_exponents(text: str) -> list[str]:
    """Return the interpretations of `text`, with numbers such as `6.4e7` written as decimals.

    As LaTeX, the `e` would be Euler's number. That is plausible only in a form such as `2e-1`, which gets both.
    """

    def expand(match: re.Match[str]) -> str:
        return f"{Decimal(match[0]):f}"

    def expand_unless_ambiguous(match: re.Match[str]) -> str:
        return match[0] if _EULER_SUM_PATTERN.fullmatch(match[0]) else expand(match)

    return list(dict.fromkeys(_EXPONENT_PATTERN.sub(rewrite, text) for rewrite in (expand, expand_unless_ambiguous)))


def compare_clock_times(gold: str, answer: str) -> bool | None:
    """Return whether the last time in `answer` is the time `gold`, or None if `gold` is not a time such as `4:30`.

    math-verify parses a time as a ratio, so it would accept `2:15` for `4:30`.
    """
    gold = _SPACING_PATTERN.sub("", gold).lower()
    gold_times = _CLOCK_TIME_PATTERN.findall(gold)
    if len(gold_times) != 1 or re.search(r"\d", _CLOCK_TIME_PATTERN.sub("", gold)):
        return None
    answer = re.sub(r"\s*:\s*", ":", _SPACING_PATTERN.sub(" ", answer).lower())
    times = list(_CLOCK_TIME_PATTERN.finditer(answer))
    if not times:  # `gold` may be a ratio, such as 3:10, for which a fraction of the same integers is correct.
        return "/" in answer.replace("frac", "/") and re.findall(r"\d+", answer) == gold_times[0].split(":")
    meridiems = {*_MERIDIEM_PATTERN.findall(gold), *_MERIDIEM_PATTERN.findall(answer[times[-1].end() :])[:1]}
    return times[-1][0].lstrip("0") == gold_times[0].lstrip("0") and len(meridiems) < 2


def has_same_spelling(gold: str, answer: str) -> bool:
    """Return False if `gold` is a word that `answer` does not contain.

    math-verify parses a word as a product of variables, so it would accept `on` for `no`.
    """
    word = _WORD_PATTERN.fullmatch(gold)
    if not word or not re.search("[aeiou]", word[1], re.IGNORECASE):
        return True
    return word[1].lower() in re.findall("[a-z]+", answer.lower())


def _read_argument(text: str) -> str:
    """Return the LaTeX argument at the start of `text`, or "" if its brace is not closed."""
    if not text.startswith("{"):
        return text.partition("$")[0].partition("\n")[0]
    depth = 0
    for token in _BRACE_PATTERN.finditer(text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[1 : token.start()]
    return ""
