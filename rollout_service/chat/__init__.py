"""Converts messages to token ids and back, with the model's own tokenizer and chat template."""

from .model import ChatModel
from .parsing import ParsedCompletion, ParsedToolCall
from .renderer import EncodedPrompt, PromptRenderer, link_tool_results
from .tokenizer import Tokenizer

__all__ = [
    "ChatModel",
    "EncodedPrompt",
    "ParsedCompletion",
    "ParsedToolCall",
    "PromptRenderer",
    "Tokenizer",
    "link_tool_results",
]
