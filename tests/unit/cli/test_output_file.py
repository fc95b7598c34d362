"""The output file of `rollout run`."""

import json

import pytest

from rollout_client import Group
from rollout_service.cli.run.output_file import OutputFile
from rollout_service.cli.run.provenance import Provenance
from rollout_service.errors import SetupError


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.mark.parametrize("content", [b"notes", b'{"prompt": "a"}', b'{"task_id": "a", "status": "ok"}\n', b"\xff\0{"])
def test_file_with_other_content_is_not_modified(output_path, content):
    output_path.write_bytes(content)
    output = OutputFile(output_path, None)
    with pytest.raises(SetupError, match=r"line 1: .*choose another --out"):
        output.scan_groups(set(), print)
    output.close()
    assert output_path.read_bytes() == content


def test_only_a_complete_line_counts_as_completed(output_path):
    output = OutputFile(output_path, None)
    output.append_group("key", Group(task_id="é", status="ok"))
    output.close()
    line = output_path.read_bytes()
    for length in range(1, len(line) + 1):
        output_path.write_bytes(line[:length])
        output = OutputFile(output_path, None)
        completed_keys = output.scan_groups({"key"}, lambda _: None)
        output.compact(prune=False)
        output.close()
        assert (completed_keys, output_path.read_bytes()) == (
            ({"key"}, line) if length >= len(line) - 1 else (set(), b"")
        )


def test_second_writer_is_rejected(output_path):
    first = OutputFile(output_path, "one")
    first.append_group("key", Group(task_id="a", status="ok"))
    with pytest.raises(SetupError, match="another `rollout run`"):
        OutputFile(output_path, "one")
    first.close()


def test_file_from_another_model_is_rejected(output_path):
    first = OutputFile(output_path, "one")
    first.append_group("key", Group(task_id="a", status="ok"))
    first.close()
    second = OutputFile(output_path, "two")
    with pytest.raises(SetupError, match="--model one, not two"):
        second.scan_groups({"key"}, print)
    second.close()
    assert json.loads(output_path.read_text())["service_model"] == "one"


def test_line_without_fingerprints_counts_as_completed(output_path):
    output_path.write_text('{"task_key":"key","format":1,"task_id":"a","status":"ok","env":"shop"}\n')
    output = OutputFile(output_path, None)
    completed_keys = output.scan_groups({"key"}, lambda _: None)
    output.set_provenance(Provenance("weights", {"shop": "code"}, 0))
    output.close()
    assert completed_keys == {"key"}


def test_served_model_name_is_not_taken_for_the_model_option(output_path):
    first = OutputFile(output_path, "one")
    first.append_group("key", Group(task_id="a", status="ok", policy="default", model="served"))
    first.close()
    second = OutputFile(output_path, "one")
    assert second.scan_groups({"key"}, lambda _: None) == {"key"}
    second.close()


def test_line_of_version_0_2_from_another_model_is_rejected(output_path):
    output_path.write_text('{"task_key":"key","model":"one","format":1,"task_id":"a","status":"ok"}\n')
    output = OutputFile(output_path, "two")
    with pytest.raises(SetupError, match="--model one, not two"):
        output.scan_groups({"key"}, print)
    output.close()
