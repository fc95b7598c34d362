"""A directory of weights is validated before an engine sees it."""

import json
import os

import pytest

from rollout_service.errors import InvalidFieldError
from rollout_service.policy.checkpoint import locate_published_directory, validate_checkpoint
from tests.support.checkpoints import TENSOR_NAMES, write_adapter, write_checkpoint


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-4])


def write_shards(directory, shard_count=2, with_index=True):
    """Write the first `shard_count` of two shards."""
    shard_names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    tensor_names = [TENSOR_NAMES[:1], TENSOR_NAMES[1:]]
    for shard_name, names in list(zip(shard_names, tensor_names, strict=True))[:shard_count]:
        (write_checkpoint(directory, names) / "model.safetensors").rename(directory / shard_name)
    if with_index:
        weight_map = {name: shard for shard, names in zip(shard_names, tensor_names, strict=True) for name in names}
        (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("write", "is_adapter"),
    [
        (write_checkpoint, False),
        (write_shards, False),
        (lambda path: write_checkpoint(path, [f"renamed.{name}" for name in TENSOR_NAMES]), False),
        (write_adapter, True),
    ],
)
def test_complete_directory_is_accepted(tmp_path, write, is_adapter):
    reference = write_checkpoint(tmp_path / "reference", [*TENSOR_NAMES, "lm_head.weight"])
    write(tmp_path / "job" / "step")
    checkpoint = validate_checkpoint(tmp_path, str(tmp_path / "job" / "step"), reference)
    assert (checkpoint.relative_path, checkpoint.is_adapter) == ("job/step", is_adapter)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.mkdir(), "neither config.json nor adapter_config.json"),
        (lambda path: (write_checkpoint(path) / "model.safetensors").unlink(), "no tensors"),
        (
            lambda path: truncate_file(write_checkpoint(path) / "model.safetensors"),
            "model.safetensors is missing, trunc",
        ),
        (lambda path: write_checkpoint(path, TENSOR_NAMES[:2]), "lacks 1 tensors .* model.norm.weight"),
        (lambda path: write_checkpoint(path, shape=(2, 4)), r"has the shape \(2, 4\)"),
        (lambda path: write_shards(path, shard_count=1), "00002-of-00002.safetensors is missing"),
        (lambda path: write_shards(path, with_index=False), "shards, but no model.safetensors.index.json"),
        (lambda path: (write_checkpoint(path) / "config.json").write_text("{"), "not a complete checkpoint"),
        (lambda path: write_adapter(path, ["q_proj.lora_A.weight"]), "lacks q_proj.lora_B.weight"),
        (lambda path: write_adapter(path, peft_type="IA3"), "peft_type is 'IA3'"),
        (lambda path: truncate_file(write_adapter(path) / "adapter_model.safetensors"), "truncated"),
    ],
)
def test_incomplete_directory_is_rejected_with_the_cause(tmp_path, write, message):
    reference = write_checkpoint(tmp_path / "reference")
    write(tmp_path / "step")
    with pytest.raises(InvalidFieldError, match=message):
        validate_checkpoint(tmp_path, "step", reference)


@pytest.mark.parametrize("directory", ["../outside", "link", "missing", "a\0b"])
def test_directory_outside_weights_root_is_rejected(tmp_path, directory):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "link").symlink_to(write_checkpoint(tmp_path / "outside"))
    with pytest.raises(InvalidFieldError, match=r"(is outside|starts at) weights_root"):
        validate_checkpoint(tmp_path / "root", directory, None)


def test_directory_that_was_overwritten_after_publishing_is_not_located(tmp_path):
    file = write_checkpoint(tmp_path / "latest") / "model.safetensors"
    fingerprint = validate_checkpoint(tmp_path, "latest", None).fingerprint
    assert locate_published_directory(tmp_path, "latest", fingerprint) == file.parent
    os.utime(file, ns=(0, file.stat().st_mtime_ns + 1))
    with pytest.raises(InvalidFieldError, match="have changed since it was published"):
        locate_published_directory(tmp_path, "latest", fingerprint)
