"""Per-token text for the viewer. A token is a byte sequence that may start or end inside a UTF-8 character."""

import codecs
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from rollout_client.types import Segment, TokenIdArray, Trajectory

from ...chat import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies represent a printable byte as itself, and the others as characters from U+0100 upward.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}
_EXCERPT_TOKENS = 24


class TokenTextDecoder:
    """Decodes token IDs into the bytes and the text of each token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def decode_tokens(self, ids: TokenIdArray) -> dict[str, Any]:
        """Decode each of `ids`.

        Returns:
            `texts`, with one string per token; a multi-token character belongs to the token that completes it.
            `bytes`, which maps each token that is not valid UTF-8 by itself to its bytes in hexadecimal.
            `controls`, the IDs of the control tokens.
        """
        token_ids = ids.tolist()
        bytes_by_token = {token: self.get_token_bytes(token) for token in set(token_ids)}
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        texts = list[str]()
        complete_texts = {
            token: text
            for token, token_bytes in bytes_by_token.items()
            if (text := _try_decode_utf8(token_bytes)) is not None
        }
        has_pending_bytes = False
        for token in token_ids:
            token_bytes = bytes_by_token[token]
            if has_pending_bytes and not b"\x80" <= token_bytes[:1] <= b"\xbf":  # The character is never completed.
                texts[-1] += decoder.decode(b"", final=True)
            texts.append(complete_texts[token] if token in complete_texts else decoder.decode(token_bytes))
            has_pending_bytes = token not in complete_texts and bool(decoder.getstate()[0])
        if has_pending_bytes:
            texts[-1] += decoder.decode(b"", final=True)
        return {
            "texts": texts,
            "bytes": {
                token: token_bytes.hex(" ")
                for token, token_bytes in bytes_by_token.items()
                if token not in complete_texts
            },
            "controls": sorted(bytes_by_token.keys() & self._tokenizer.control_token_ids.values()),
        }

    def decode_text(self, ids: Iterable[int]) -> str:
        """Decode `ids` into one string, with backslash escapes for invalid UTF-8."""
        return b"".join(map(self.get_token_bytes, ids)).decode(errors="backslashreplace")

    def get_token_bytes(self, token: int) -> bytes:
        """Return the bytes of `token`, or its ID in brackets if it is not in the vocabulary."""
        vocabulary_entry = self._tokenizer.reference.id_to_token(token) if token >= 0 else None
        if vocabulary_entry is None:
            return f"[{token}]".encode()
        if token in self._added_tokens:
            return self._added_tokens[token].encode()
        if "ByteLevel" in self._decoder_description and _BYTES_BY_CHARACTER.keys() >= set(vocabulary_entry):
            return bytes(_BYTES_BY_CHARACTER[character] for character in vocabulary_entry)
        if "ByteFallback" in self._decoder_description:
            match = _BYTE_TOKEN.fullmatch(vocabulary_entry)
            if match:
                return bytes.fromhex(match[1])
        # Decode it after another token, because decoders strip the leading space of a text.
        anchor = self._tokenizer.encode_text("a").tolist()
        return self._tokenizer.decode([*anchor, token]).removeprefix(self._tokenizer.decode(anchor)).encode()

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self._tokenizer.reference.get_added_tokens_decoder().items()}

    @cached_property
    def _decoder_description(self) -> str:
        return str(self._tokenizer.reference.decoder)


def _try_decode_utf8(token_bytes: bytes) -> str | None:
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return None


def find_divergence(
    trajectory: Trajectory, segment_index: int, decoder: TokenTextDecoder | None
) -> dict[str, Any] | None:
    """Find where a segment diverges from the earlier segment with which it shares the longest prefix.

    Return None if `segment_index` is 0. With a `decoder`, include the text of both segments after that prefix.
    """
    if not segment_index:
        return None
    ids = trajectory.segments[segment_index].token_ids
    shared_count, parent = max(
        (_get_common_prefix_length(trajectory.segments[other].token_ids, ids), other) for other in range(segment_index)
    )
    divergence: dict[str, Any] = {"segment": parent, "shared_token_count": shared_count}
    if decoder:
        for name, tokens in (("parent_text", trajectory.segments[parent].token_ids), ("text", ids)):
            divergence[name] = decoder.decode_text(tokens[shared_count : shared_count + _EXCERPT_TOKENS].tolist())
    return divergence


def _get_common_prefix_length(first: TokenIdArray, second: TokenIdArray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def get_top_logprobs(segment: Segment, position: int, decoder: TokenTextDecoder | None) -> list[dict[str, Any]]:
    """Return the top logprobs at `position` of `segment`; empty unless it was sampled with top logprobs."""
    top = segment.top
    if top is None or not segment.loss_mask[position : position + 1].any():
        return []
    start = top.k * int(np.count_nonzero(segment.loss_mask[:position]))
    row = slice(start, start + top.k)
    return [
        {"id": token, "logprob": logprob, "text": decoder.decode_text([token]) if decoder else None}
        for token, logprob in zip(top.token_ids[row].tolist(), top.logprobs[row].tolist(), strict=False)
    ]
