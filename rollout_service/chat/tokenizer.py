"""Tokenization that prevents control-token injection: only the chat template's own text can become a control token.

1. Before rendering, `mask` replaces each control token string in the message content with a random placeholder.
2. `encode_rendered` splits the rendered text at the control tokens that remain, which are the template's own.
3. It restores the placeholders in each text span between them, and encodes the whole span with a copy of the tokenizer
   that has no control tokens.
"""

import functools
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import fastokens
import numpy as np
import orjson
import tokenizers

from rollout_client.types import TokenIdArray

from ..errors import SetupError

SAMPLE_TEXT = (
    "Hello, world! It's 12345.67 km\tto  the café (cafe\u0301).\r\n\n  def f(x):\n     return x**2  # 你好，世界 🙂"
    ' {"name": "add", "arguments": {"a": [1, 20, 300]}} I\'LL see naïve Ünïcode, привет, ١٢٣ \u00a0 \n'
)
"""Text on which two different tokenizers are likely to disagree."""

_MAX_PROBED_TOKENS = 64


class Tokenizer:
    """Encodes content and rendered prompts so that content never yields a control token. Thread-safe.

    Args:
        reference: The model's unmodified tokenizer.
        template: The source of the chat template. An added token that occurs in it is a control token.
        markers: Further strings to mask in content although they are not tokens, such as reasoning markers.
        reference_json: `reference.to_str()`, if the caller already has it.
    """

    def __init__(
        self,
        reference: tokenizers.Tokenizer,
        template: str = "",
        markers: Iterable[str] = (),
        reference_json: str | None = None,
    ) -> None:
        self.reference = reference
        self.vocab_size: int = reference.get_vocab_size()
        config = orjson.loads(reference_json or reference.to_str())
        config |= {"post_processor": None, "truncation": None, "padding": None}
        self.digest = hashlib.sha256(orjson.dumps(config, option=orjson.OPT_SORT_KEYS)).hexdigest()
        self._adds_prefix_space = _disable_prefix_space(config["pre_tokenizer"])

        control_tokens = _find_control_tokens(config, template)
        self.control_token_ids: dict[str, int] = {token["content"]: token["id"] for token in control_tokens}
        """The id of each control token, by its string."""
        self._lstrip_tokens = {token["content"] for token in control_tokens if token["lstrip"]}
        self._rstrip_tokens = {token["content"] for token in control_tokens if token["rstrip"]}
        self._control_pattern = _compile_alternation(self.control_token_ids)
        self._encode_plain_text = _build_plain_text_encoder(config, self.control_token_ids)

        self._masked_strings = sorted({*self.control_token_ids, *markers})
        self._mask_pattern = _compile_alternation(self._masked_strings)
        prefix = f"m{secrets.token_hex(8)}"
        self._placeholders = {text: f"{prefix}n{index}x" for index, text in enumerate(self._masked_strings)}
        self._placeholder_pattern = re.compile(rf"{prefix}n(\d+)x")

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, including special tokens."""
        return str(self.reference.decode(ids, skip_special_tokens=False))

    def ends_with_stop_string(self, ids: list[int], stop_strings: list[str]) -> bool:
        """Return whether the last tokens of `ids` contain one of `stop_strings`."""
        if not stop_strings:
            return False
        # A token is at least one byte long, which bounds the number of tokens that a stop string can span.
        max_token_count = max(len(stop_string.encode()) for stop_string in stop_strings) + 1
        text = self.decode(ids[-max_token_count:])
        return any(stop_string in text for stop_string in stop_strings)

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `encode_text(text)`."""
        return len(self._encode_plain_text(text))

    def encode_text(self, text: str) -> TokenIdArray:
        """Encode message content. The result has no control token, even if `text` contains the string of one."""
        return np.array(self._encode_plain_text(text), np.int32)

    def mask(self, value: Any) -> Any:
        """Replace control token strings with placeholders in `value`, a string or any JSON value."""
        if isinstance(value, str):
            return self._mask_pattern.sub(lambda match: self._placeholders[match[0]], value)
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        return value

    def unmask(self, text: str) -> str:
        """Restore the strings that `mask` replaced in `text`."""
        return self._placeholder_pattern.sub(lambda match: self._masked_strings[int(match[1])], text)

    def encode_rendered(self, text: str) -> TokenIdArray:
        """Encode `text`, the output of the chat template for masked messages."""
        parts = self._control_pattern.split(text)  # Text spans at even indices, control tokens at odd indices.
        if self._adds_prefix_space and parts[0] and not parts[0].startswith(" "):
            parts[0] = " " + parts[0]
        ids: list[int] = []
        for index in range(0, len(parts), 2):
            span = parts[index]
            next_control = parts[index + 1] if index + 1 < len(parts) else None
            if index and parts[index - 1] in self._rstrip_tokens:
                span = span.lstrip()
            if next_control in self._lstrip_tokens:
                span = span.rstrip()
            if span:
                ids += self._encode_plain_text(self.unmask(span))
            if next_control:
                ids.append(self.control_token_ids[next_control])
        return np.array(ids, np.int32)

    def find_first_control_token(self, text: str) -> str | None:
        """Return the string of the first control token in `text`, or None."""
        match = self._control_pattern.search(text)
        return match[0] if match else None


def _compile_alternation(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern whose group 1 matches the longest of `strings`. Without strings, it never matches."""
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _find_control_tokens(config: dict[str, Any], template: str) -> list[dict[str, Any]]:
    """Return the added tokens in `config` that content must not yield.

    Some vocabularies also add ordinary text as tokens, such as runs of spaces. Content may yield those.
    """

    @functools.cache
    def load_base_tokenizer() -> Any:
        return tokenizers.Tokenizer.from_str(orjson.dumps(config | {"added_tokens": []}).decode())

    def is_control_token(token: dict[str, Any]) -> bool:
        text = token["content"]
        if token["special"]:
            return True
        if text.isspace() or text.isalnum():
            return False
        return text in template or bool(load_base_tokenizer().encode(text).ids != [token["id"]])

    return [token for token in config["added_tokens"] if is_control_token(token)]


def _disable_prefix_space(pre_tokenizer: dict[str, Any] | None) -> bool:
    """Change `prepend_scheme` from "first" to "never" in `pre_tokenizer`, and return whether it was "first".

    Metaspace prepends a space to the first text span only. Spans are encoded separately here, so each would get one.
    """
    if pre_tokenizer is None:
        return False
    if pre_tokenizer.get("prepend_scheme") == "first":
        pre_tokenizer["prepend_scheme"] = "never"
        return True
    return any(_disable_prefix_space(child) for child in pre_tokenizer.get("pretokenizers", []))


def _make_control_tokens_unreachable(config: dict[str, Any], control_ids: dict[str, int]) -> dict[str, Any]:
    """Return a copy of `config` in which the control tokens have random strings that no text contains.

    They cannot be deleted, because loading a tokenizer would then renumber the other added tokens.
    """
    secret = secrets.token_hex(8)
    renamed = {text: f"\x00{secret}{token_id}\x00" for text, token_id in control_ids.items()}
    model = dict(config["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed.get(text, text): token_id for text, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if renamed.keys().isdisjoint((*pair, "".join(pair)))]
    added_tokens = [
        token | {"content": renamed.get(token["content"], token["content"])} for token in config["added_tokens"]
    ]
    return config | {"model": model, "added_tokens": added_tokens}


def _build_plain_text_encoder(config: dict[str, Any], control_ids: dict[str, int]) -> Callable[[str], list[int]]:
    """Return an encoder that yields none of `control_ids`: fastokens if it agrees with tokenizers, else tokenizers."""
    config = _make_control_tokens_unreachable(config, control_ids)
    config_json = orjson.dumps(config).decode()
    try:
        baseline: Any = tokenizers.Tokenizer.from_str(config_json)
    except Exception as error:
        raise SetupError(f"--model: cannot build a copy of the tokenizer without control tokens: {error}") from None

    probes = [
        SAMPLE_TEXT,
        SAMPLE_TEXT[7:],
        " a",
        "\n",
        *list(control_ids)[:_MAX_PROBED_TOKENS],
        *(token["content"] for token in config["added_tokens"][-_MAX_PROBED_TOKENS:]),
    ]

    def encode_with_baseline(text: str) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = baseline.encode_batch_fast([text])[0].ids
        return ids

    def encode_with_fallback(text: str) -> list[int]:
        try:
            ids: list[int] = fast.encode(text).ids
        except ValueError:  # fastokens rejects a byte without a token, which the model's own tokenizer skips.
            return encode_with_baseline(text)
        return ids

    try:
        fast = fastokens.Tokenizer.from_json_str(config_json)
        if all(fast.encode(text).ids == baseline.encode(text).ids for text in probes):
            return encode_with_fallback
    except ValueError:  # fastokens does not support every kind of tokenizer.
        pass
    return encode_with_baseline
