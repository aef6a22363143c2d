"""Our envs in other libraries' trainers."""
