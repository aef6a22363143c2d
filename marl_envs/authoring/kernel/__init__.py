"""Envs written for one row in plain Python, and compiled over the batch."""
