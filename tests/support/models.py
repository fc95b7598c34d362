"""Chat models for tests: SmolLM2's tokenizer, with its own template or with a stock one."""

import functools
from importlib.metadata import distribution
from pathlib import Path

import tokenizers

from rollout_service.chat import ChatModel

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
QWEN_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def read_template(name):
    """Return the source of a stock chat template from the trl package."""
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def load_smollm():
    """Load SmolLM2 with its own template."""
    return ChatModel.load(SMOLLM)


@functools.cache
def load_qwen_template(name="qwen3"):
    """Load SmolLM2's vocabulary, with Qwen's markers as non-special added tokens, and the stock template `name`."""
    tokenizer = tokenizers.Tokenizer.from_str(load_smollm().tokenizer.reference.to_str())
    tokenizer.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in QWEN_MARKERS])
    return ChatModel(tokenizer, read_template(name), {"eos_token": "<|im_end|>"}, [2])


def encode_text(text, model=None):
    """Encode `text` with the unmodified tokenizer, so that control token strings become control tokens."""
    return (model or load_qwen_template()).tokenizer.reference.encode(text, add_special_tokens=False).ids


def decode_ids(ids, model=None):
    """Decode `ids`, including control tokens."""
    return (model or load_qwen_template()).tokenizer.decode([int(token) for token in ids])
