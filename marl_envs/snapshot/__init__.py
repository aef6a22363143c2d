"""Saving and loading the state that each layer of an env declares. See specs/snapshots.md."""
