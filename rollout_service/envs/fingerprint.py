"""The fingerprint of an environment: a digest of its source files and of the settings that affect its results."""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..settings import EnvSettings
from .spec import EnvironmentSpec

_SERVICE_DIRECTORY = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_MAX_COMMAND_FILE_BYTES = 2**20


def compute_environment_fingerprint(target: Any, settings: EnvSettings, spec: EnvironmentSpec | None) -> str:
    """Return the fingerprint of the environment that `settings` configures. Moving its files does not change it.

    Args:
        target: The class, list of functions or context manager that `settings` names.
        settings: The environment's table in the config file.
        spec: The spec of `target`, or None for a context manager, whose class is unknown until it is entered.
    """
    definitions = list(target) if isinstance(target, list | tuple) else [target]
    if spec:
        definitions += [*spec.cls.__mro__, *(reward.function for reward in spec.reward_functions)]
    paths = {_get_source_path(definition) for definition in definitions}
    for reference in (settings.target, *(reward.function for reward in settings.rewards)):
        location = (reference or "").rpartition(":")[0]
        paths.add(Path(location).expanduser() if location.endswith(".py") else _get_module_path(location))
    for argument in settings.command or ():
        with contextlib.suppress(OSError, ValueError):
            if Path(argument).stat().st_size <= _MAX_COMMAND_FILE_BYTES:
                paths.add(Path(argument))
    digests: dict[Path, str] = {}
    for path in paths:
        if path:
            _hash_with_imports(path.resolve(), digests)
    description = [
        sorted(digests.values()),
        (settings.target or "").rpartition(":")[2],
        settings.model_dump(exclude={"target", "rewards", "isolated", "max_instances"}, exclude_defaults=True),
        [(reward.function.rpartition(":")[2], reward.weight) for reward in settings.rewards],
    ]
    return hashlib.blake2b(json.dumps(description, sort_keys=True, default=str).encode(), digest_size=16).hexdigest()


def _get_source_path(definition: Any) -> Path | None:
    function = definition.func if isinstance(definition, functools.partial) else definition
    module = inspect.getmodule(function)
    return _get_module_path(module.__name__) if module else None


def _get_module_path(module_name: str) -> Path | None:
    file_name = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(file_name) if file_name else None


def _hash_with_imports(root_path: Path, digests: dict[Path, str]) -> None:
    """Add the digest of `root_path` to `digests`, and those of the project's files that it imports, directly or not.

    The project is the directory from which the file's top-level package is imported. For an installed package, it is
    the file's own directory.
    """
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(root_path.parts)
    if root_path.is_relative_to(_STANDARD_LIBRARY) and not is_installed:
        return
    import_root = next((parent for parent in root_path.parents if not (parent / "__init__.py").exists()), Path("/"))
    project = import_root
    if is_installed or root_path.is_relative_to(_SERVICE_DIRECTORY):
        project = root_path if root_path.parent == import_root else root_path.parent
    pending = [root_path]
    while pending:
        path = pending.pop()
        if path in digests or not path.is_relative_to(project) or not path.is_file():
            continue
        source = path.read_bytes()
        digests[path] = hashlib.blake2b(source, digest_size=16).hexdigest()
        if path.suffix == ".py":
            pending += _get_import_candidates(path, source, import_root)


def _get_import_candidates(path: Path, source: bytes, import_root: Path) -> Iterator[Path]:
    """Yield the paths that the imports in `source`, the content of `path`, may refer to."""
    for level, name in _parse_imports(source):
        bases = path.parents[level - 1 : level] if level else {import_root, path.parent}
        for base in bases:
            for part in name.split("."):
                yield base / part / "__init__.py"
                yield base / f"{part}.py"
                base = base / part


@functools.lru_cache(maxsize=256)
def _parse_imports(source: bytes) -> frozenset[tuple[int, str]]:
    """Return the relative level and the dotted name of each import in `source`."""
    imports: set[tuple[int, str]] = set()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                imports.update((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imports.update((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)
    return frozenset(imports)
