"""Adapters that run a trainer's rollouts on the service.

The modules `trl`, `trl_async`, `skyrl`, `verl` and `slime` each import their own trainer. This package imports none.
"""

from .source import AdapterError, Source

__all__ = ["AdapterError", "Source"]
