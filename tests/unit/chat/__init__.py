"""Unit tests of `rollout_service.chat`."""
