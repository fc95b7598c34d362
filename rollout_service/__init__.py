"""Prompts in, exact token trajectories out."""
