"""Tests of a service in the test process, on the scripted engine."""
