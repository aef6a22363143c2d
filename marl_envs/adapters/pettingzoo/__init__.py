"""PettingZoo's parallel and turn-based envs."""
