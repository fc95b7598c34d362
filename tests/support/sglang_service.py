"""A service that is connected to the fake SGLang server."""

import contextlib

from tests.support.fake_sglang import FakeSglang
from tests.support.harness import start_service


class ClockEnvironment:
    """An environment with one tool, `hour`, which returns 9."""

    async def hour(self) -> int:
        return 9


@contextlib.asynccontextmanager
async def start_sglang_service(*script, settings=None, **options):
    """Yield the harness of a service with `settings` whose engine is `FakeSglang(*script, **options)`."""
    async with (
        FakeSglang(*script, **options) as engine,
        start_service(envs={"clock": ClockEnvironment}, engine=engine, **settings or {}) as harness,
    ):
        yield harness
