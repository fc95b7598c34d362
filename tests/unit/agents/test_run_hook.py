"""An environment's method `run` is either the agent hook or an ordinary tool, depending on its signature."""

import pytest

from rollout_service.envs import Endpoint
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.errors import SetupError


def make_spec(run_method):
    return EnvironmentSpec("example", type("Example", (), {"run": run_method, "other": lambda self: None}))


def run_with_documented_parameter(self, endpoint):
    """Call an API.

    Args:
        endpoint: Its path.
    """


def run_with_string_parameter(self, endpoint: str): ...


def run_with_endpoint_annotation(self, server: Endpoint):
    """Call an API.

    Args:
        endpoint: Its path.
    """


@pytest.mark.parametrize(
    "run_method",
    [
        lambda self, code: None,
        lambda self: None,
        lambda self, endpoint, body: None,
        lambda self, path: self.base_url + path,
        run_with_documented_parameter,
        run_with_string_parameter,
    ],
)
def test_run_is_a_tool_if_it_takes_no_endpoint(run_method):
    spec = make_spec(run_method)
    assert not spec.is_agent
    assert sorted(spec.tools) == ["other", "run"]


@pytest.mark.parametrize("run_method", [lambda self, endpoint: None, run_with_endpoint_annotation])
def test_run_is_the_agent_hook_if_it_takes_an_endpoint(run_method):
    assert make_spec(run_method).is_agent


def test_an_agent_hook_with_a_misnamed_parameter_is_a_setup_error():
    with pytest.raises(SetupError, match=r"define an agent as run\(endpoint\)"):
        make_spec(lambda self, ep: ep.base_url)
