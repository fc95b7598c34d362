"""The removal of the service's secrets from its environment variables."""

import os

import pytest
from sqlalchemy import make_url

from rollout_service.cli.secret_variables import remove_secret_variables
from rollout_service.settings import load_settings

OPTIONS = {"model": "any", "engine": "later"}


def test_service_secrets_are_removed_and_other_variables_are_retained(monkeypatch):
    retained = {"OPENAI_API_KEY": "engine-key", "PGPASSWORD": "other-database", "ROLLOUT_MODEL": "any"}
    removed = {
        "rollout_api_key": "full-key",
        "ROLLOUT_READ_KEY": "read-key",
        "ROLLOUT_ENGINE_API_KEY": "engine-key",
        "VLLM_API_KEY": "engine-key",
        "ROLLOUT_VLLM_ARGS": "--api-key engine-key",
        "ROLLOUT_NOTIFY": "json://127.0.0.1/token",
        "ROLLOUT_STORE": "postgresql://user:store-password@127.0.0.1/rollout",
    }
    monkeypatch.setattr(os, "environ", retained | removed)
    settings = load_settings(None, OPTIONS)
    assert remove_secret_variables(settings) == settings
    assert os.environ == retained


@pytest.mark.parametrize("password", ["plain-password", "p@ss w/rd&+%"])
def test_store_retains_the_password_from_pgpassword(monkeypatch, password):
    monkeypatch.setattr(os, "environ", {"PGPASSWORD": password})
    settings = remove_secret_variables(load_settings(None, OPTIONS | {"store": "postgresql://user@127.0.0.1/rollout"}))
    assert os.environ == {}
    assert make_url(settings.store).query == {"password": password} and password in settings.get_secrets()
