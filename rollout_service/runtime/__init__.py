"""Process-level utilities that know nothing about rollouts: timeouts, retries, logging and child processes."""
