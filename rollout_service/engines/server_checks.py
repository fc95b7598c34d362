"""The checks that apply to every engine behind HTTP, whichever server it is."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec
import numpy as np

from rollout_client.invariants import PLACEHOLDER_LOGPROB
from rollout_client.token_buffer import CANDIDATE_DTYPE, TopCandidates
from rollout_client.types import TokenIdArray

from ..chat.tokenizer import SAMPLE_TEXT, Tokenizer
from ..errors import SetupError
from .http import PROBE_TIMEOUT, EngineHttpClient, EngineHttpError
from .protocol import EngineError

PROBE_PROMPT = "Once upon a time, there was a"


class UpdateSupport(NamedTuple):
    """Why each part of a weight update cannot work on an engine. None means that it works."""

    checkpoint_problem: str | None = None
    adapter_problem: str | None = None
    restart_detection_problem: str | None = None


class ServedModel(msgspec.Struct):
    """One item of `/v1/models`. A LoRA adapter has a `parent`."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class ModelList(msgspec.Struct):
    """The response of `/v1/models`."""

    data: list[ServedModel]


class TokenizeResponse(msgspec.Struct):
    """The response of `/tokenize`."""

    tokens: list[int]


async def fetch_model_names(http: EngineHttpClient) -> frozenset[str]:
    """Return the names of the base model and of the adapters that the server has loaded."""
    return frozenset(model.id for model in (await http.request_json("/v1/models", None, ModelList, PROBE_TIMEOUT)).data)


async def has_same_tokenizer(
    http: EngineHttpClient, model: str, tokenizer: Tokenizer, detokenize: Callable[[list[int]], Awaitable[str]]
) -> bool:
    """Return whether the server splits text as `tokenizer` does, has its added tokens, and has no further tokens."""

    async def decode_remotely(ids: list[int]) -> str:
        try:
            return remove_whitespace(await detokenize(ids))
        except EngineHttpError as error:
            if error.status not in (400, 500):
                raise
            return ""  # The server does not know these ids.

    added_ids = list(tokenizer.reference.get_added_tokens_decoder())
    sample_ids = sorted(set(range(0, tokenizer.vocab_size, max(1, tokenizer.vocab_size // 1000))) - set(added_ids))
    text = SAMPLE_TEXT + tokenizer.decode(sample_ids)
    body = {"model": model, "prompt": text, "add_special_tokens": False}
    remote_ids = (await http.request_json("/tokenize", body, TokenizeResponse)).tokens
    return (
        remote_ids == tokenizer.reference.encode(text, add_special_tokens=False).ids
        and await decode_remotely(added_ids) == remove_whitespace(tokenizer.decode(added_ids))
        and not await decode_remotely([tokenizer.vocab_size])
    )


def make_tokenizer_mismatch_error(engine_name: str, model: str) -> SetupError:
    return SetupError(
        f"the tokenizer of --model is not that of {engine_name}, which serves {model!r}. "
        "Set --model to the name or directory that the engine loaded"
    )


def remove_whitespace(text: str) -> str:
    """Normalize decoded `text` for comparison, since decoders differ in the spaces that they put between tokens."""
    return "".join(text.split())


def check_prompt(echo: msgspec.Raw, reported_length: int | None, sent_json: bytes, sent_length: int) -> None:
    """Raise EngineError unless the engine's `echo` of the prompt ids, and its count of them, match what was sent."""
    echoed_json = bytes(echo)
    if echoed_json == b"null" and reported_length is None:
        raise EngineError("the response has neither the prompt's ids nor its length")
    if echoed_json not in (sent_json, b"null") and b"".join(echoed_json.split()) != sent_json:
        raise EngineError("the engine echoed another prompt than it was sent")
    if reported_length not in (None, sent_length):
        raise EngineError(f"the engine counted {reported_length} prompt tokens, but was sent {sent_length}")


def convert_token_ids(ids: list[int]) -> TokenIdArray:
    try:
        return np.array(ids, np.int32)
    except OverflowError:
        raise EngineError("the response has a token id outside the range of int32") from None


def select_top_logprobs(rows: list[list[tuple[int, float]]], count: int) -> TopCandidates:
    """Return the `count` most likely candidates of each of `rows`, which hold pairs of token id and logprob."""
    try:
        top = np.array([sorted(row, key=lambda pair: -pair[1])[:count] for row in rows], CANDIDATE_DTYPE)
    except (ValueError, OverflowError):
        raise EngineError(f"the response does not have {count} top logprobs for each token") from None
    top["logprob"] = np.maximum(top["logprob"], PLACEHOLDER_LOGPROB)
    return top
