"""The environments that tasks can name. All are imported and inspected at start-up, never for a single task."""

import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ..errors import format_exception
from ..settings import EnvSettings
from .command import DISABLE_TRACING_VARIABLE
from .errors import EnvironmentSetupError
from .fingerprint import compute_environment_fingerprint
from .loading import build_environment, get_installed_targets, load_target
from .spec import EnvironmentSpec


class EnvironmentRegistry(dict[str, EnvironmentSpec]):
    """The registered environments by name."""

    def __init__(self) -> None:
        self.unavailable_reasons: dict[str, str] = {}
        """For each installed environment that is not registered, the reason."""
        self.fingerprints: dict[str, str] = {}
        """The fingerprint of each environment, as of the time when its code was imported."""

    def register(self, spec: EnvironmentSpec, target: Any, settings: EnvSettings) -> None:
        """Register `spec`, which was built from `target` and `settings`."""
        self[spec.name] = spec
        is_factory = not isinstance(target, type | list | tuple)
        self.fingerprints[spec.name] = compute_environment_fingerprint(target, settings, None if is_factory else spec)

    def register_installed(self, name: str) -> None:
        """Register the installed environment `name` with default settings, or record why that is impossible."""
        settings = EnvSettings()
        try:
            target = load_target(name, settings)
            if isinstance(target, type):
                self.register(build_environment(name, target, settings), target, settings)
            else:
                self.unavailable_reasons[name] = f"set its options in an [env.{name}] table of the config file"
        except EnvironmentSetupError as error:
            self.unavailable_reasons[name] = error.reason


@contextlib.asynccontextmanager
async def open_environments(configured: Mapping[str, EnvSettings]) -> AsyncIterator[EnvironmentRegistry]:
    """Yield a registry of the `configured` environments, and of the installed ones that need no settings.

    Leaving the context stops the fork servers and releases the resources that instances share.
    """
    os.environ.setdefault(DISABLE_TRACING_VARIABLE, "1")
    registry = EnvironmentRegistry()
    async with contextlib.AsyncExitStack() as stack:
        for name in get_installed_targets().keys() - configured.keys():
            registry.register_installed(name)
        for name, settings in configured.items():
            target = load_target(name, settings)
            if inspect.isasyncgenfunction(getattr(target, "__wrapped__", None)):
                registry.register(await _enter_factory(stack, name, target, settings), target, settings)
            else:
                registry.register(build_environment(name, target, settings), target, settings)
        for spec in registry.values():
            stack.push_async_callback(spec.reward_fork_server.stop)
        yield registry


async def _enter_factory(
    stack: contextlib.AsyncExitStack, name: str, factory: Any, settings: EnvSettings
) -> EnvironmentSpec:
    """Enter `factory` on `stack`, and return the spec of the class that it yields.

    A factory is an `@asynccontextmanager` function that takes the options and owns what all instances share.
    """
    try:
        cls = await stack.enter_async_context(factory(**settings.options))
    except Exception as error:
        raise EnvironmentSetupError(name, f"setup failed. {format_exception(error)}") from None
    isolated = getattr(cls, "isolated", False) if settings.isolated is None else settings.isolated
    spec = build_environment(name, cls, settings.model_copy(update={"options": {}, "isolated": isolated}))
    if spec.fork_server:
        reason = "it cannot be isolated, because its instances share the resources of its context manager"
        raise EnvironmentSetupError(name, reason)
    return spec
