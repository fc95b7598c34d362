"""The precedence and validation of settings."""

import pytest

from rollout_service.engine_spec import EngineKind, EngineSpec
from rollout_service.errors import SetupError
from rollout_service.settings import load_settings


def test_flags_override_variables_which_override_the_config_file(tmp_path, monkeypatch):
    path = tmp_path / "rollout.toml"
    path.write_text(
        '\ufeffmodel = "file"\r\nport = 1\r\nmax_episodes = 1\r\nengine = "local"\r\n[env.a]\r\ntarget = "m:A"\r\n',
        encoding="utf-8",
    )
    monkeypatch.setenv("ROLLOUT_PORT", "2")
    monkeypatch.setenv("ROLLOUT_MAX_EPISODES", "2")
    monkeypatch.setenv("ROLLOUT_ENGINE", "http://a:1/v1, http://b:2/")
    settings = load_settings(path, {"port": 3, "env": ["b=m:B"]})
    assert (settings.model, settings.max_episodes, settings.port) == ("file", 2, 3)
    assert settings.engine == [EngineSpec(EngineKind.VLLM, "http://a:1"), EngineSpec(EngineKind.VLLM, "http://b:2")]
    assert settings.host == "127.0.0.1"
    assert list(settings.env) == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a key"),
        ({"host": ""}, "needs a key"),
        ({"engine": "localhost:8000"}, "engine: give one or more URLs"),
        ({"max_episode": 3}, "max_episode: no such setting"),
        ({"env": ["envs.py:Mine"]}, "NAME=FILE.py:Class"),
    ],
)
def test_invalid_setting_is_rejected_with_its_reason(options, message):
    with pytest.raises(SetupError, match=message):
        load_settings(None, {"model": "m", "engine": "local"} | options)
