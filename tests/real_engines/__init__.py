"""Tests on a real vLLM or on real weights."""
