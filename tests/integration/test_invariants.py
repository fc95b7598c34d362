"""The service, the client and `rollout check` detect corrupted groups, and group files preserve valid ones."""

import asyncio
import copy
import gzip
import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from rollout_client import Failure, FormatError, Group, InvariantError, check_group, read_groups, write_groups
from rollout_client.token_buffer import TokenBuffer
from rollout_client.wire import from_json, from_msgpack, to_json, to_msgpack
from rollout_service.cli import app
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.json_values import is_json_superset
from tests.support.programs import ROOT

SCRIPT = make_script(tool_call("calculator", expression="1+1"), "It is 2.")


class ConstantCalculator:
    async def calculator(self, expression: str):
        return "2"

    async def get_reward(self):
        return 1


@pytest.fixture(scope="module")
def valid_group():
    async def run_group():
        async with start_service(SCRIPT, {"tool": ConstantCalculator}) as harness:
            return await harness.run_group(env="tool", n=2, metadata={"row": "é"})

    return asyncio.run(run_group())


class CorruptionTarget:
    """A copy of a group, with the parts of its second trajectory that the corruptions modify."""

    def __init__(self, group):
        self.group = copy.deepcopy(group)
        self.trajectory = self.group.trajectories[1]
        self.segment = self.trajectory.segments[0]
        self.turn = self.trajectory.turns[0]
        self.version_span = self.segment.versions[0]
        self.positions = {"prompt": 0, "sampled": self.turn.start, "bridge": self.turn.end, "last": -1}


def set_element(array_name, position_name, value):
    """Return a corruption that sets one element of an array of the segment."""

    def corrupt(target):
        getattr(target.segment, array_name)[target.positions[position_name]] = value

    return corrupt


def set_fields(part_name, **values):
    """Return a corruption that sets fields of the attribute `part_name` of its target."""

    def corrupt(target):
        for name, value in values.items():
            setattr(getattr(target, part_name), name, value)

    return corrupt


def transform_arrays(segment, transform):
    for name in ("token_ids", "loss_mask", "logprobs"):
        setattr(segment, name, transform(getattr(segment, name)))


def delete_bridge_token(target):
    """Shift the later spans too, so that only the prompt digest can detect the deletion."""
    transform_arrays(target.segment, lambda array: np.delete(array, target.positions["bridge"]))
    for span in (target.trajectory.turns[1], target.segment.versions[1]):
        span.start -= 1
        span.end -= 1


def append_bridge_token(target):
    transform_arrays(target.segment, lambda array: np.pad(array, (0, 1)))


def delete_last_logprob(target):
    target.segment.logprobs = target.segment.logprobs[:-1]


def lower_context_budget(target):
    target.group.max_context_tokens = len(target.segment.token_ids) - 1


# Each value is the invariant that must be reported, and the function that violates it.
CORRUPTIONS = {
    "short logprobs": ("alignment", delete_last_logprob),
    "trained bridge token": ("alignment", set_element("loss_mask", "bridge", 1)),
    "mask value 2": ("alignment", set_element("loss_mask", "sampled", 2)),
    "missing turn": ("alignment", lambda target: target.trajectory.turns.pop(0)),
    "turns out of order": ("alignment", lambda target: target.trajectory.turns.reverse()),
    "turn without a segment": ("alignment", set_fields("turn", segment=-1)),
    "missing version span": ("alignment", lambda target: target.segment.versions.pop()),
    "segment without a turn": ("alignment", lambda target: target.trajectory.segments.append(target.segment)),
    "no segment": ("alignment", set_fields("trajectory", segments=[], turns=[])),
    "wrong prompt length": ("alignment", set_fields("segment", prompt_length=3)),
    "changed prompt token": ("prompt", set_element("token_ids", "prompt", 77)),
    "changed sampled token": ("prompt", set_element("token_ids", "sampled", 77)),
    "deleted bridge token": ("prompt", delete_bridge_token),
    "NaN logprob": ("logprobs", set_element("logprobs", "sampled", np.nan)),
    "infinite logprob": ("logprobs", set_element("logprobs", "sampled", -np.inf)),
    "positive logprob": ("logprobs", set_element("logprobs", "sampled", 0.01)),
    "placeholder logprob": ("logprobs", set_element("logprobs", "sampled", -9999)),
    "logprob on a bridge token": ("logprobs", set_element("logprobs", "bridge", -1)),
    "context budget exceeded": ("budget", lower_context_budget),
    "no context budget": ("budget", set_fields("group", max_context_tokens=None)),
    "last token not sampled": ("budget", append_bridge_token),
    "truncated but answered": ("ending", set_fields("trajectory", truncated=True)),
    "max_turns but not truncated": ("ending", set_fields("trajectory", stop_reason="max_turns")),
    "failed with tokens": ("status", set_fields("trajectory", status="failed", error=Failure("x", "y"))),
    "cancelled with tokens": ("status", set_fields("group", status="cancelled")),
    "ok without trajectories": ("status", set_fields("group", trajectories=[])),
    "negative last id": ("alignment", set_element("token_ids", "last", -5)),
    "negative version": ("alignment", set_fields("version_span", version=-1)),
    "repeated index": ("status", set_fields("trajectory", index=0)),
    "negative index": ("status", set_fields("trajectory", index=-1)),
    "advantage without a reward": ("status", set_fields("trajectory", reward=None)),
    "NaN turn reward": ("status", set_fields("turn", reward=float("nan"))),
    "infinite reward part": ("status", set_fields("trajectory", reward_parts={"x": float("inf")})),
    "NaN reward": ("status", set_fields("trajectory", reward=float("nan"))),
}


def corrupt_group(group, corruption_name):
    """Return a copy of `group` with one of `CORRUPTIONS` applied."""
    _, corrupt = CORRUPTIONS[corruption_name]
    target = CorruptionTarget(group)
    corrupt(target)
    return target.group


def test_valid_group_has_no_violations(valid_group):
    assert check_group(valid_group) == []


@pytest.mark.parametrize("corruption_name", CORRUPTIONS)
def test_check_group_names_the_violated_invariant(valid_group, corruption_name):
    expected_invariant, _ = CORRUPTIONS[corruption_name]
    violations = check_group(corrupt_group(valid_group, corruption_name))
    invariants = {re.sub(r"^trajectory \d: ", "", violation).partition(":")[0] for violation in violations}
    assert invariants == {expected_invariant}


def test_json_and_msgpack_round_trips_are_lossless(valid_group):
    assert from_json(to_json(valid_group), Group) == from_msgpack(to_msgpack(valid_group), Group) == valid_group


def test_group_equality_compares_array_values(valid_group):
    assert corrupt_group(valid_group, "positive logprob") != valid_group


def test_json_decoding_restores_array_dtypes(valid_group):
    segment = from_json(to_json(valid_group), Group).trajectories[0].segments[0]
    dtypes = (segment.token_ids.dtype, segment.loss_mask.dtype, segment.logprobs.dtype)
    assert dtypes == (np.int32, np.uint8, np.float32)


async def test_violation_in_the_service_fails_the_trajectory(monkeypatch):
    build_segment = TokenBuffer.build_segment

    def build_segment_with_shifted_mask(buffer):
        segment = build_segment(buffer)
        segment.loss_mask = np.roll(segment.loss_mask, -1)
        return segment

    monkeypatch.setattr(TokenBuffer, "build_segment", build_segment_with_shifted_mask)
    async with start_service() as harness:
        trajectory = await harness.run_episode()
        assert (await harness.client.info()).stats["failed_invariant"] == 1
    assert (trajectory.status, trajectory.error.code, trajectory.segments) == ("failed", "invariant", [])


async def test_client_rejects_a_group_that_was_corrupted_in_the_store(monkeypatch):
    monkeypatch.setattr(
        "rollout_service.store.encoding.to_msgpack",
        lambda group: to_msgpack(corrupt_group(group, "deleted bridge token")),
    )
    async with start_service(SCRIPT, {"tool": ConstantCalculator}) as harness:
        with pytest.raises(InvariantError, match="trajectory 1: prompt"):
            await harness.run_group(env="tool", n=2)


def run_check_command(path):
    """Return the exit code and the output of `rollout check` for `path`."""
    result = CliRunner().invoke(app, ["check", str(path)])
    return result.exit_code, result.output


@pytest.fixture
def path(tmp_path):
    """The path of a group file that does not exist yet."""
    return tmp_path / "groups.jsonl"


def test_read_groups_returns_what_write_groups_wrote(valid_group, path):
    write_groups(path, [valid_group, valid_group])
    assert list(read_groups(path)) == [valid_group, valid_group]


def test_rollout_check_counts_valid_groups(valid_group, path):
    write_groups(path, [valid_group, valid_group])
    exit_code, output = run_check_command(path)
    assert exit_code == 0
    assert "2 groups, 4 trajectories" in output


def encode_with_bom_and_blank_lines(group):
    """Return four CRLF-terminated lines, of which the first and the third contain `group`."""
    return b"\xef\xbb\xbf" + (to_json(group) + b"\r\n\r\n") * 2


def test_rollout_check_accepts_a_bom_crlf_and_blank_lines(valid_group, path):
    path.write_bytes(encode_with_bom_and_blank_lines(valid_group))
    exit_code, _ = run_check_command(path)
    assert exit_code == 0


def test_invalid_lines_are_reported_with_their_line_numbers(valid_group, path):
    cases = [
        (to_json(corrupt_group(valid_group, "trained bridge token")), "task"),
        (b'{"format": 2}', "group format 2 is newer"),
        (to_json(valid_group).replace(b'"token_ids":[1,', b'"token_ids":[1.5,'), "not a group"),
        (to_json(valid_group)[:-9], "not a group"),
        (b"\xff", "not a group"),
    ]
    path.write_bytes(encode_with_bom_and_blank_lines(valid_group) + b"\n".join(line for line, _ in cases))
    exit_code, output = run_check_command(path)
    assert exit_code == 1
    for line_number, (_, message) in enumerate(cases, 5):
        assert f"{path}:{line_number}: {message}" in output
    with pytest.raises(FormatError, match="line 6"):
        list(read_groups(path))


def test_rollout_check_reports_one_error_for_a_file_in_another_format(valid_group, path):
    for content, message in [
        (gzip.compress((to_json(valid_group) + b"\n") * 50, mtime=0), "decompress it"),
        (json.dumps(json.loads(to_json(valid_group)), indent=1).encode(), "no line of this file"),
    ]:
        path.write_bytes(content)
        exit_code, output = run_check_command(path)
        assert (exit_code, output.count("\n")) == (1, 1)
        assert message in output


def test_rollout_check_fails_for_an_empty_file(path):
    path.touch()
    exit_code, _ = run_check_command(path)
    assert exit_code == 1


def test_group_appended_after_a_truncated_line_is_readable(valid_group, path):
    path.write_bytes(to_json(valid_group)[:-9])
    write_groups(path, [valid_group])
    _, output = run_check_command(path)
    assert f"{path}:1: not a group" in output
    assert "1 groups" in output


def test_appending_preserves_a_last_line_without_a_newline(valid_group, path):
    path.write_bytes(to_json(valid_group))
    write_groups(path, [valid_group])
    assert list(read_groups(path)) == [valid_group, valid_group]


def test_format_1_file_is_read_without_loss():
    path = ROOT / "tests/data/groups-format-1.jsonl"
    for line, group in zip(path.read_text(encoding="utf-8").splitlines(), read_groups(path), strict=True):
        assert check_group(group) == []
        assert is_json_superset(json.loads(to_json(group)), json.loads(line))
