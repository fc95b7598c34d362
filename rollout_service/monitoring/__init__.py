"""Prometheus metrics and notifications. Nothing in this package blocks an episode."""

from .monitor import Monitor

__all__ = ["Monitor"]
