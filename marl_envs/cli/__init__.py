"""The `marl-envs` command."""
