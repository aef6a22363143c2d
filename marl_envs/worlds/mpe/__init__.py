"""The particle worlds, with the rules of the `mpe2` package."""
