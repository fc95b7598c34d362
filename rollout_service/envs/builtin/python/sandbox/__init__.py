"""Sandboxes for model-written code. None exposes the host's files, network or environment variables."""
