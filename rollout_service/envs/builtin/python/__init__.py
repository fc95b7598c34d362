"""The `python` environment: math problems with a sandboxed code interpreter."""

from .environment import Python

__all__ = ["Python"]
