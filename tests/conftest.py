"""Settings and fixtures for all tiers of tests."""

import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
# The developer's own settings must not reach the services that the tests start.
for name in [name for name in os.environ if name.startswith("ROLLOUT_") and not name.startswith("ROLLOUT_TEST_")]:
    del os.environ[name]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the markers by which the Makefile selects tests, from each test's directory and fixtures."""
    for item in items:
        fixtures = set(item.fixturenames)
        if "system" in item.path.parts[-3:]:
            item.add_marker(pytest.mark.system)
        if item.path.parent.name == "real_engines" or fixtures & {"vllm_url", "vllm_command"}:
            item.add_marker(pytest.mark.real_engine)
        if "postgres" in fixtures or item.get_closest_marker("real_engine"):
            item.add_marker(pytest.mark.external)


@pytest.fixture(scope="session")
def vllm_command():
    return os.environ.get("ROLLOUT_TEST_VLLM_COMMAND") or pytest.skip("ROLLOUT_TEST_VLLM_COMMAND is not set")


@pytest.fixture(scope="session")
def vllm_url(request, tmp_path_factory):
    """A stock vLLM that serves SmolLM2-135M-Instruct: the one at ROLLOUT_TEST_VLLM_URL, or one that the tests start."""
    if url := os.environ.get("ROLLOUT_TEST_VLLM_URL"):
        yield url
        return
    if not os.environ.get("ROLLOUT_TEST_VLLM_COMMAND"):
        pytest.skip("neither ROLLOUT_TEST_VLLM_URL nor ROLLOUT_TEST_VLLM_COMMAND is set")
    from tests.support.vllm_server import start_vllm

    with start_vllm(request.getfixturevalue("vllm_command"), tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import PostgresServer

    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.external)])
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()
