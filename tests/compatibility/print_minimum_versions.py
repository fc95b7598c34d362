"""Print each dependency of a pyproject.toml pinned to its lower bound, in the format of a constraints file.

Usage: python print_minimum_versions.py PYPROJECT_PATH

The dependencies of every extra but `dev` are included; a constraint affects only a package that is being installed.

uv's `--resolution lowest-direct` selects a later version when a lower bound cannot be installed. Exact pins make
such a bound an error.
"""

import re
import sys
import tomllib
from pathlib import Path

LOWER_BOUND_PATTERN = re.compile(r"(?P<name>[\w.-]+)(\[.*\])?>=(?P<version>[\d.]+)")


def pin_to_lower_bound(requirement):
    """Return `requirement`, which must start with `NAME>=VERSION`, as `NAME==VERSION`."""
    match = LOWER_BOUND_PATTERN.match(requirement)
    if match is None:
        raise SystemExit(f"dependency {requirement!r} has no lower bound: expected NAME>=VERSION")
    return f"{match['name']}=={match['version']}"


def main():
    pyproject = tomllib.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    requirements = pyproject["project"]["dependencies"]
    for extra_name, extra_requirements in pyproject["project"].get("optional-dependencies", {}).items():
        if extra_name != "dev":
            requirements.extend(extra_requirements)
    for requirement in requirements:
        print(pin_to_lower_bound(requirement))


if __name__ == "__main__":
    main()
