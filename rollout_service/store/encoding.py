"""The stored form of a group: msgpack, or JSON if it has an integer that exceeds msgpack's 64 bits."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollout_client.statistics import GroupStatistics, compute_group_statistics
from rollout_client.types import Group
from rollout_client.wire import from_json, from_msgpack, to_json, to_msgpack

MAX_GROUP_DEPTH = 200
"""Decoders are recursive, so a deeper value would be readable or not depending on the reader's call stack."""
_MAX_REWARD_MAGNITUDE = 1e200
"""Keeps the sum of the rewards of a run finite."""


class EncodedGroup(NamedTuple):
    """A group with its statistics and its stored form `body`. Its seq is 0 until it is stored."""

    group: Group
    statistics: GroupStatistics
    body: bytes

    def make_body(self, seq: int) -> bytes:
        """Return `body` with `seq`. That field precedes all user data, so the first match is the field."""
        if is_json_body(self.body):
            return self.body.replace(b'"seq":0', b'"seq":%d' % seq, 1)
        return self.body.replace(b"\xa3seq\x00", b"\xa3seq" + msgspec.msgpack.encode(seq), 1)


def encode_group(group: Group) -> EncodedGroup:
    """Encode `group`. Use `validate_encoded_group` unless its content has been decoded from a stored form."""
    group = msgspec.structs.replace(group, seq=0)
    return EncodedGroup(group, compute_group_statistics(group), encode_body(group))


def validate_encoded_group(encoded: EncodedGroup, max_bytes: int) -> None:
    """Raise an exception unless `encoded` has at most `max_bytes`, and can be read as msgpack and as JSON."""
    if len(encoded.body) > max_bytes:
        raise ValueError(f"it has {len(encoded.body)} bytes, and the limit is {max_bytes}; lower n or the budget")
    group = decode_body(encoded.body)
    untyped_values: list[object] = [group.metadata, group.tools, group.sampling, group.chat_template_kwargs]
    for trajectory in group.trajectories:
        untyped_values.append(trajectory.messages)
        for conversation in trajectory.conversations:
            untyped_values += [conversation.messages, conversation.tools]
    if exceeds_depth(untyped_values, MAX_GROUP_DEPTH):
        raise ValueError(f"a value is nested more than {MAX_GROUP_DEPTH} levels deep")
    from_json(msgspec.json.encode(group, enc_hook=_omit_finite_array), Group)
    for reward in encoded.statistics.rewards:
        if not abs(reward) <= _MAX_REWARD_MAGNITUDE:
            raise ValueError(f"the magnitude of the reward {reward} exceeds {_MAX_REWARD_MAGNITUDE}")


def encode_body(group: Group) -> bytes:
    """Return the stored form of `group`."""
    try:
        return to_msgpack(group)
    except OverflowError:
        return to_json(group)


def decode_body(body: bytes) -> Group:
    """Return the group whose stored form is `body`."""
    return from_json(body, Group) if is_json_body(body) else from_msgpack(body, Group)


def is_json_body(body: bytes) -> bool:
    """Return whether the stored form `body` is JSON. No msgpack map starts with this byte."""
    return body.startswith(b"{")


def convert_body_to_json(body: bytes) -> bytes:
    """Return the stored form `body` as JSON."""
    return body if is_json_body(body) else to_json(decode_body(body))


def convert_body_to_msgpack(body: bytes) -> bytes:
    """Return the stored form `body` as msgpack. An integer of more than 64 bits becomes a decimal string."""
    return to_msgpack(_replace_big_integers(decode_body(body))) if is_json_body(body) else body


def exceeds_depth(value: object, max_depth: int) -> bool:
    """Return whether the dicts and lists in `value` are nested more than `max_depth` levels deep."""
    level = [value]
    for _ in range(max_depth):
        containers = [item for item in level if isinstance(item, (dict, list))]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return False
    return True


def _omit_finite_array(value: Any) -> tuple[()]:
    """Encode an array as empty, so that validation does not format each token. JSON has only finite numbers."""
    if not isinstance(value, np.ndarray):
        raise TypeError(f"JSON cannot represent a value of type {type(value).__name__}")
    if value.dtype.kind == "f" and not np.isfinite(value).all():
        raise ValueError("an array contains a number that is not finite")
    return ()


def _replace_big_integers(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _replace_big_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_big_integers(item) for item in value]
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
