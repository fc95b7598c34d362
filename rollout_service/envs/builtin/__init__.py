"""Environments that ship with the service."""

import json

from rollout_client.types import Message


def make_example_call(name: str, arguments: dict[str, object], result: str) -> list[Message]:
    """Return a call of tool `name` with `arguments`, and its `result`, as messages for a few-shot preamble.

    Very small models imitate examples more reliably than they follow instructions.
    """
    call = {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
