"""Scripts and helpers for tests of pauses and policy versions."""

from rollout_service.testing import tool_call
from tests.support.harness import make_script

WAIT_SCRIPT = make_script(f"Let me wait for that. {tool_call('wait')}", "Done.")


def make_blocking_environment(release, started=None):
    """Return `envs` with the environment `waiting`, whose tool appends to `started` and blocks until `release`."""

    class BlockingEnvironment:
        async def wait(self):
            if started is not None:
                started.append(self)
            await release.wait()

    return {"waiting": BlockingEnvironment}


def get_versions(trajectory):
    """Return the policy version of each sampled span of `trajectory`."""
    return [span.version for segment in trajectory.segments for span in segment.versions]
