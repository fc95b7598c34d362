"""The embedded engine, which runs a transformers model in the service's process. Requires the `local` extra."""

from .engine import LocalEngine

__all__ = ["LocalEngine"]
