"""Benchmarks of the service's interfaces, on smaller and larger inputs than those of the standard workload."""
