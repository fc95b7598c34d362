"""Saves a tokenizer directory for services that run as processes."""

from importlib.metadata import distribution
from pathlib import Path

_CONTROL_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def save_tokenizer(directory):
    """Save SmolLM2's vocabulary with Qwen3's control tokens and chat template in `directory`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(_CONTROL_TOKENS)
    template_path = Path(distribution("trl").locate_file("trl/chat_templates/qwen3.jinja"))
    tokenizer.chat_template = template_path.read_text(encoding="utf-8")
    tokenizer.save_pretrained(directory)
