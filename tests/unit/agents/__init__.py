"""Unit tests of `rollout_service.agents`."""
