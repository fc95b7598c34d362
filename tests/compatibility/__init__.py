"""Checks of the built wheels with other Python and dependency versions. The entry point is `run`."""
