"""These tests import the client and a trainer, but never the service, which runs in a separate process."""

import os

import pytest

pytest.register_assert_rewrite("tests.trainers.service_handle")

from tests.trainers.service_handle import start_service_subprocess  # noqa: E402

# Each test module needs its trainer's virtual environment. `make test-trainers` passes them to pytest by name.
collect_ignore_glob = ["test_*.py"]
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(TRL_EXPERIMENTAL_SILENCE="1")


@pytest.fixture(scope="module")
def module_service(request, tmp_path_factory):
    """One service for a whole test module. The module's ENGINE_KIND selects the engine that it starts with."""
    with start_service_subprocess(tmp_path_factory.mktemp("service"), request.module.ENGINE_KIND) as service:
        yield service


@pytest.fixture
def service(module_service):
    """The module's service, with the runs of earlier tests deleted."""
    module_service.pop_groups()
    return module_service
