"""Tests with real processes, PostgreSQL, nginx, a browser, the deployment files or the manual's samples."""
