"""Environments: plain classes whose public methods are tools."""

from .protocol import Endpoint, EnvironmentFailure, Feedback

__all__ = ["Endpoint", "EnvironmentFailure", "Feedback"]
