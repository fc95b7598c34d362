"""The `openenv` adapter, which exposes an OpenEnv server as an environment."""

from .environment import open_openenv

__all__ = ["open_openenv"]
