"""Check that the optional dependencies of a built-in environment are installed."""

import importlib.util

from ...errors import SetupError


def require_extras(**modules: str) -> None:
    """Raise SetupError if an extra is not installed, without importing it.

    `modules` maps the name of each extra to a module that it installs.
    """
    missing = [extra for extra, module in modules.items() if importlib.util.find_spec(module) is None]
    if missing:
        raise SetupError(f"an extra is missing: pip install 'rollout-service[{','.join(missing)}]'")
