"""Pictures of envs and of rollouts."""
