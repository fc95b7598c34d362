"""The file system of the bubblewrap sandbox: an interpreter, its libraries, and selected packages."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .....errors import format_exception
from ....protocol import EnvironmentFailure

PACKAGES_DIRECTORY = "/packages"
_DEFAULT_PACKAGES = ("numpy", "scipy", "sympy", "mpmath")
_SYSTEM_LIBRARY_DIRECTORIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
# Importing the packages also writes their bytecode, which the read-only sandbox cannot do.
_PROBE_SCRIPT = """
import importlib, importlib.util, json, os, sys
modules = [importlib.import_module(name) for name in sys.argv[1:] if importlib.util.find_spec(name)]
paths = {m.__name__: list(m.__path__)[0] if hasattr(m, "__path__") else m.__file__ for m in modules}
print(json.dumps([sys._base_executable, os.path.dirname(os.path.dirname(os.__file__)), paths]))
"""


class SandboxLayout(NamedTuple):
    """The interpreter's path and the mounts that it needs."""

    executable: str
    mounts: list[str]
    """The mounts, as bwrap arguments."""


@functools.cache
def build_sandbox_layout(interpreter: str | None, packages: tuple[str, ...]) -> SandboxLayout:
    """Return the read-only mounts for `interpreter`, `packages` and those of `_DEFAULT_PACKAGES` that are installed."""
    executable, library_directory, package_paths = _probe_interpreter(interpreter or sys.executable, packages)
    system_directories = [Path(name) for name in _SYSTEM_LIBRARY_DIRECTORIES if Path(name).exists()]
    mounted_directories = sorted({directory.resolve() for directory in [*system_directories, library_directory]})
    mounts = ["--ro-bind-try", "/etc/ld.so.cache", "/etc/ld.so.cache"]
    for path in [*mounted_directories, executable]:
        mounts += ["--ro-bind", str(path), str(path)]
    for link in filter(Path.is_symlink, system_directories):
        mounts += ["--symlink", str(link.resolve()), str(link)]
    for directory in _find_private_directories(mounted_directories):
        mounts += ["--tmpfs", str(directory), "--remount-ro", str(directory)]
    for package_path in map(Path, package_paths.values()):
        # Wheels keep their shared libraries beside the package.
        for path in filter(Path.exists, [package_path, package_path.with_name(f"{package_path.name}.libs")]):
            mounts += ["--ro-bind", str(path), f"{PACKAGES_DIRECTORY}/{path.name}"]
    return SandboxLayout(str(executable), mounts)


def _probe_interpreter(interpreter: str, packages: tuple[str, ...]) -> tuple[Path, Path, dict[str, str]]:
    """Run `interpreter`, and return its executable, its library directory and the path of each package."""
    try:
        command = [str(Path(interpreter).expanduser()), "-I", "-c", _PROBE_SCRIPT, *_DEFAULT_PACKAGES, *packages]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240)
        if result.returncode:
            raise ValueError(result.stderr.strip()[-500:] or f"it exited with status {result.returncode}")
        executable, library_directory, package_paths = json.loads(result.stdout.rstrip().rpartition("\n")[2])
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise EnvironmentFailure(
            f"interpreter {interpreter} does not run as a Python interpreter. {format_exception(error)}"
        ) from None
    missing = [name for name in packages if name not in package_paths]
    if missing:
        raise EnvironmentFailure(f"packages: {interpreter} cannot import {', '.join(missing)}")
    return Path(executable).resolve(), Path(library_directory), package_paths


def _find_private_directories(mounted_directories: list[Path]) -> list[Path]:
    """Return the directories under `mounted_directories` that must be masked.

    They include site-packages, because the service and its graders may be installed there.
    """
    private = {Path.cwd(), Path.home().resolve(), Path(__file__).resolve().parents[4]}
    private |= {path.resolve() for directory in mounted_directories for path in directory.glob("python3*/*-packages")}
    exposed = {path for path in private if any(path.is_relative_to(directory) for directory in mounted_directories)}
    return sorted(path for path in exposed if not exposed.intersection(path.parents))
