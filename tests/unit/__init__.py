"""Tests that use no socket and no subprocess."""
