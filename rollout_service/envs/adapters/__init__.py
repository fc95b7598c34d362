"""Adapters that run environments written for other frameworks, unmodified."""
