"""The temporary service that `rollout run` starts when --url is not given."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout_client import AsyncClient

from ...engine_spec import EngineKind
from ...engines.protocol import EngineError
from ...envs.fingerprint import compute_environment_fingerprint
from ...envs.loading import build_environment, get_installed_targets, load_target
from ...envs.spec import EnvironmentSpec
from ...errors import SetupError
from ...policy.checkpoint import compute_fingerprint
from ...policy.engine_record import DEFAULT_LABEL
from ...policy.state import DEFAULT_POLICY, INITIAL_BASE_ID, Policy
from ...settings import EnvSettings, Settings
from ...task import Task
from ..options import ServiceOptions
from .provenance import Provenance
from .task_files import FileTask

if TYPE_CHECKING:
    from ...app import Service

log = logging.getLogger(__name__)
_ANNOUNCEMENT_INTERVAL_S = 0.5
_UNCONNECTED_ENGINE_TIMEOUT_S = 1


def load_local_settings(options: ServiceOptions, directory: str, env: str | None) -> Settings:
    """Load settings with a free port and a store in `directory`. `env` is the default environment of the tasks."""
    # These override the config file and the environment variables, which may describe a running service.
    overrides = ["host=127.0.0.1", "port=0", f"store=sqlite:///{directory}/run.db"]
    settings = ServiceOptions(options.provided | {"set": [*overrides, *options.provided.get("set", [])]}).load_settings(
        drain_s=0
    )
    if env in get_installed_targets():
        # An installed environment that opens a resource starts only if it is configured.
        settings.env.setdefault(env, EnvSettings())
    return settings


def get_local_provenance(settings: Settings, tasks: list[FileTask]) -> Provenance:
    """Validate `tasks`, and return their provenance as far as it is known without a running engine."""
    environment_fingerprints = _validate_environments(settings, tasks)
    # Hugging Face's cache is not examined, because the model may be downloaded only when the service starts.
    directory = Path(settings.model)
    weights_fingerprint = compute_fingerprint(directory) if directory.is_dir() else "initial"
    return Provenance(weights_fingerprint, environment_fingerprints)


def has_external_engine(settings: Settings) -> bool:
    """Return whether an engine may hold other weights than those of `settings.model`."""
    return settings.uses_engine(EngineKind.VLLM) or settings.uses_engine(EngineKind.SGLANG)


def run_on_local_service(
    settings: Settings,
    provenance: Provenance,
    run_tasks: Callable[[str, str | None, Provenance], Coroutine[Any, Any, None]],
) -> bool:
    """Call `run_tasks` with the URL and API key of a new service. Return whether a signal interrupted it."""
    from ..process import run_service  # This import takes seconds, so it follows the validation.

    api_key = settings.api_key.get_secret_value() if settings.api_key else None

    async def run_when_ready(service: "Service") -> None:
        def stop_after_error(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                service.supervisor.stop_requested.set()

        await service.wait_until_ready()  # Sampling parameters are validated against the engine's capabilities.
        labels = await _fetch_weight_labels(service)
        parts = [str(provenance.weights_fingerprint), *sorted(labels)]
        policy = service.policies.get_gate(DEFAULT_POLICY).policy
        if not _has_initial_weights(policy):  # A trainer has used this --store.
            parts.append(policy.salt)
        announcer = asyncio.create_task(_run_announcement_loop(service, api_key, labels))
        announcer.add_done_callback(stop_after_error)
        try:
            await run_tasks(service.url, api_key, provenance._replace(weights_fingerprint="/".join(parts)))
        finally:
            announcer.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await announcer  # If it has failed and stopped the service, this raises its error.

    log.warning("loading %s and waiting for the engine", settings.model)
    return run_service(settings, run_when_ready, logging.WARNING)


def _has_initial_weights(policy: Policy) -> bool:
    return policy.base_id == INITIAL_BASE_ID and policy.model is None


async def _fetch_weight_labels(service: "Service") -> set[str]:
    """Return the weight labels that a trainer has given to the reachable engines of `service`."""
    from ...backends import TokenBackend

    labels = set()
    for handle in service.backend.pool.handles if isinstance(service.backend, TokenBackend) else ():
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(None if handle.is_usable else _UNCONNECTED_ENGINE_TIMEOUT_S):
                labels.add((await handle.engine.fetch_identity()).label)
    return {label for label in labels if label and label != DEFAULT_LABEL}


async def _run_announcement_loop(service: "Service", api_key: str | None, initial_labels: set[str]) -> None:
    """Announce the weights of each engine that a trainer has labelled as version 0, which does not alter the engine.

    No trainer calls `resume` on this service, so such an engine would otherwise get no work.
    """
    known_labels = set(initial_labels)
    async with AsyncClient(service.url, api_key=api_key) as client:
        while True:
            engines = service.backend.get_status().engines
            is_engine_idle = any(engine.weight_problem and not engine.problem for engine in engines)
            if is_engine_idle and _has_initial_weights(service.policies.get_gate(DEFAULT_POLICY).policy):
                new_labels = await _fetch_weight_labels(service) - known_labels
                if new_labels:
                    log.warning("an engine now has the weight label %r, so the scores mix weights", min(new_labels))
                known_labels |= new_labels
                await client.resume(0)
            await asyncio.sleep(_ANNOUNCEMENT_INTERVAL_S)


def _validate_environments(settings: Settings, tasks: list[FileTask]) -> dict[str, str]:
    """Validate the `env` and `args` of `tasks` without loading the model. Return the environments' fingerprints."""
    fingerprints = {}
    environments: dict[str, EnvironmentSpec | None] = {}
    for task in tasks:
        name = task.body.get("env")
        if name is None:
            continue
        if name not in environments:
            known_names = sorted({*settings.env, *get_installed_targets()})
            if name not in known_names:
                hint = "add it with --env NAME=FILE.py:Class"
                raise SetupError(
                    f"{task.location}: env: {name!r:.80} is not registered (known: {', '.join(known_names)}); {hint}"
                )
            env_settings = settings.env.get(name, EnvSettings())
            target = load_target(name, env_settings)
            # If the target opens a resource, its class is unknown until the service has opened it.
            environments[name] = (
                build_environment(name, target, env_settings) if isinstance(target, type | list | tuple) else None
            )
            fingerprints[name] = compute_environment_fingerprint(target, env_settings, environments[name])
        environment = environments[name]
        if environment:
            try:
                environment.bind_reset_arguments(Task.model_validate(task.body))
            except TypeError as error:
                raise SetupError(
                    f"{task.location}: args: they do not match reset of environment {name}: {error}"
                ) from None
    return fingerprints
