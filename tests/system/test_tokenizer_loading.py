"""The tokenizer loads in a subprocess, is cached, and equals that of `AutoTokenizer`. The service imports no torch."""

import asyncio
import importlib.util
import json
import subprocess
from pathlib import Path

import httpx
import pytest

from rollout_service.chat import ChatModel
from rollout_service.chat.loader import load_pretrained_tokenizer
from rollout_service.errors import SetupError
from rollout_service.testing import ScriptedVllm
from tests.support.commands import start_service_process
from tests.support.models import SMOLLM, load_smollm
from tests.support.waiting import wait_until_sync


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    """An empty tokenizer cache. The Hugging Face cache stays where it is."""
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model_directory(tmp_path, cache_home):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch to be installed")
async def test_a_ready_service_has_not_imported_torch(tmp_path):
    async with ScriptedVllm(load_smollm()) as engine:

        def read_memory_maps():
            with start_service_process(tmp_path, "--model", SMOLLM, "--engine", engine.url) as process:
                wait_until_sync(lambda: httpx.get(f"{process.url}/readyz").is_success, "/readyz")
                return Path(f"/proc/{process.pid}/maps").read_text()

        memory_maps = await asyncio.to_thread(read_memory_maps)
    assert "tokenizers" in memory_maps
    assert "libtorch" not in memory_maps


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_the_loaded_model_equals_one_built_from_auto_tokenizer(model_directory, tokenizer_class):
    from transformers import AutoTokenizer

    config_path = model_directory / "tokenizer_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tokenizer_class": tokenizer_class}))
    (model_directory / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    reference = AutoTokenizer.from_pretrained(model_directory)
    expected = ChatModel(reference.backend_tokenizer, reference.chat_template, reference.special_tokens_map, [0, 2])

    actual = ChatModel.load(str(model_directory))
    assert actual.fingerprint == expected.fingerprint
    assert actual.stop_ids == expected.stop_ids
    assert actual.tokenizer.reference.to_str() == reference.backend_tokenizer.to_str()
    assert load_pretrained_tokenizer(str(model_directory)).special_tokens == reference.special_tokens_map


def test_a_second_load_starts_no_subprocess(model_directory, monkeypatch):
    first = load_pretrained_tokenizer(str(model_directory))
    monkeypatch.delattr(subprocess, "run")
    assert load_pretrained_tokenizer(str(model_directory)) == first


def test_a_changed_file_invalidates_the_cache(model_directory):
    load_pretrained_tokenizer(str(model_directory))
    (model_directory / "chat_template.jinja").write_text("changed")
    assert load_pretrained_tokenizer(str(model_directory)).chat_template == "changed"


def test_a_corrupt_cache_entry_is_replaced(model_directory, cache_home):
    first = load_pretrained_tokenizer(str(model_directory))
    (entry,) = cache_home.rglob("*.json")
    entry.write_text("{")
    assert load_pretrained_tokenizer(str(model_directory)) == first
    assert json.loads(entry.read_text())["stop_ids"] == first.stop_ids


def test_a_tokenizer_loads_if_the_cache_cannot_be_written(model_directory, cache_home):
    cache_home.write_text("not a directory")
    assert load_pretrained_tokenizer(str(model_directory)).stop_ids == [2]


def test_a_directory_without_a_tokenizer_is_a_setup_error(tmp_path):
    with pytest.raises(SetupError, match=r"--model: cannot load a tokenizer from .*Error: "):
        load_pretrained_tokenizer(str(tmp_path))
