"""Isaac Lab's direct, manager-based and multi-agent envs."""
