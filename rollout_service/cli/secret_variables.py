"""Removes the service's secrets from the environment variables of its process."""

import os

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from ..settings import Settings

_SECRET_VARIABLES = ("ROLLOUT_API_KEY", "ROLLOUT_READ_KEY", "ROLLOUT_ENGINE_API_KEY", "ROLLOUT_NOTIFY", "ROLLOUT_STORE")


def remove_secret_variables(settings: Settings) -> Settings:
    """Delete the variables that hold the secrets in `settings`, so that no environment reads or inherits them.

    Return the settings to use from now on, in which `store` includes the password that was in PGPASSWORD. Variables
    of other programs, such as OPENAI_API_KEY, are retained.
    """
    settings = settings.model_copy(update={"store": _add_store_password(settings.store)})
    secrets = list(filter(None, settings.get_secrets()))
    for name, value in list(os.environ.items()):
        is_service_variable = name.upper().startswith("ROLLOUT_") or name == "VLLM_API_KEY"
        if name.upper() in _SECRET_VARIABLES or (is_service_variable and any(secret in value for secret in secrets)):
            del os.environ[name]
    return settings


def _add_store_password(store: str) -> str:
    """Move PGPASSWORD into the URL `store`, if it is the password of that database."""
    password = os.environ.get("PGPASSWORD")
    if not (password and store.startswith("postgres")):
        return store
    try:
        url = make_url(store)
    except (ArgumentError, ValueError):  # The store reports this when it is opened.
        return store
    if (url.password or url.query.get("password", password)) != password:
        return store
    del os.environ["PGPASSWORD"]
    return url.update_query_dict({"password": password}).render_as_string(hide_password=False)
