"""Unit tests of `rollout_service.policy`."""
