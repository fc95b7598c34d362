"""Executors run an environment instance, either in the service's process or in a subprocess."""
