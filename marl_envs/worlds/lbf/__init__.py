"""Level-based foraging: players on a grid lift food together."""
