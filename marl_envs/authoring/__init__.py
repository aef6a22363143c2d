"""Writing envs."""
