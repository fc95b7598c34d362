"""Loads the target that an environment's settings name. The service and the fork servers both use this module."""

import ast
import functools
import importlib
import importlib.util
import sys
import zlib
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import SetupError, format_exception
from ..settings import EnvSettings
from .command import create_command_class
from .errors import EnvironmentSetupError
from .spec import EnvironmentSpec, RewardFunction


@functools.cache
def get_installed_targets() -> dict[str, str]:
    """Return the `module:Name` target of each environment that an installed package declares as an entry point."""
    return {entry.name: entry.value for entry in entry_points(group="rollout_service.environments")}


def load_target(name: str, settings: EnvSettings) -> Any:
    """Return the class, list of functions or context manager that `settings` names for the environment `name`."""
    if settings.command:
        return create_command_class(name, settings)
    if settings.target is None and name not in get_installed_targets() and settings.rewards:
        return object  # An environment may consist of reward functions only.
    target = settings.target or name
    return _import_object(name, get_installed_targets().get(target, target))


def build_environment(name: str, target: Any, settings: EnvSettings) -> EnvironmentSpec:
    """Return the spec of `target`, a class or a list of functions, with the reward functions in `settings`."""
    if isinstance(target, list | tuple):
        target = type("Tools", (), {"tools": target})
    if not isinstance(target, type):
        raise EnvironmentSetupError(name, f"target {settings.target!r} is neither a class nor a list of functions")
    select_class = getattr(target, "_for_settings", None)  # This hook validates the options and returns the class.
    if select_class:
        try:
            target = select_class(settings)
        except SetupError as error:
            raise EnvironmentSetupError(name, str(error)) from None
        except Exception as error:
            raise EnvironmentSetupError(name, format_exception(error)) from None
    reward_functions = [
        RewardFunction(_import_object(name, reward.function), reward.weight) for reward in settings.rewards
    ]
    # Agents are isolated by default. Their SDKs keep settings per process, and a blocking model call would block the
    # event loop that has to answer it.
    return EnvironmentSpec(name, target, settings, reward_functions, isolate_agent=True)


def _import_object(environment_name: str, target: str) -> Any:
    """Return the object that `target` names as `FILE.py:Name` or `module:Name`."""
    location, _, attribute = target.rpartition(":")
    if not location:
        installed_names = ", ".join(sorted(get_installed_targets()))
        reason = f"target {target!r} must be FILE.py:Name, module:Name, or one of {installed_names}"
        raise EnvironmentSetupError(environment_name, reason)
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
        return getattr(module, attribute)
    except Exception as error:
        raise EnvironmentSetupError(environment_name, f"cannot load {target}. {format_exception(error)}") from None


def _import_file(path: Path) -> ModuleType:
    """Import the file at `path` once, under a module name that is derived from the path."""
    path = path.expanduser().resolve(strict=True)
    module_name = f"rollout_env_{zlib.crc32(bytes(path)):x}"
    if module_name not in sys.modules:
        sys.path.append(str(path.parent))  # The file can import its sibling modules, as a script can.
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec and module_spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
        try:
            try:
                module_spec.loader.exec_module(sys.modules[module_name])
            finally:  # Also check after an error, which a shadowed module may have caused.
                _check_shadowed_imports(path, path.parent, {path})
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


def _check_shadowed_imports(path: Path, directory: Path, visited: set[Path]) -> None:
    """Raise ImportError if `path` imports, directly or not, a module of `directory` whose name resolves elsewhere.

    A process has one module per name, so a file could get another environment's `utils` instead of its own.
    """
    for module_name in sorted(_find_imported_modules(path)):
        stem = directory.joinpath(*module_name.split("."))
        candidates = (stem / "__init__.py", stem.with_suffix(".py"))
        expected_path = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
        if expected_path is None or expected_path in visited:
            continue
        visited.add(expected_path)
        try:
            module_spec = importlib.util.find_spec(module_name)
        except (ImportError, ValueError):
            continue
        if module_spec and module_spec.origin and Path(module_spec.origin).resolve() != expected_path:
            raise ImportError(
                f"{path.name} imports {module_name}, which resolves to {module_spec.origin} "
                f"instead of {expected_path}; rename the latter"
            )
        _check_shadowed_imports(expected_path, directory, visited)


def _find_imported_modules(path: Path) -> set[str]:
    """Return the names in the absolute imports of the file at `path`, with all their parent packages."""
    names: list[str] = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
