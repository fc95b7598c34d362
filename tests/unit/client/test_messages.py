import copy

import pytest

from rollout_client.messages import decode_arguments, decode_tool_calls

CALL = {"id": "call_0", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": [2]}'}}


def test_decode_arguments_returns_a_dict():
    assert decode_arguments(CALL) == {"a": 1, "b": [2]}


def test_decode_tool_calls_replaces_only_the_arguments():
    decoded = decode_tool_calls({"role": "assistant", "content": "", "tool_calls": [CALL]})
    expected_call = {"id": "call_0", "type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": [2]}}}
    assert decoded == {"role": "assistant", "content": "", "tool_calls": [expected_call]}


def test_decode_tool_calls_does_not_modify_the_message():
    message = {"role": "assistant", "content": "", "tool_calls": [copy.deepcopy(CALL)]}
    decode_tool_calls(message)
    assert message["tool_calls"] == [CALL]


@pytest.mark.parametrize("fields", [{}, {"tool_calls": []}, {"tool_calls": None}])
def test_message_without_tool_calls_is_returned_itself(fields):
    message = {"role": "assistant", "content": "4"} | fields
    assert decode_tool_calls(message) is message
