"""The same rows in another shape."""
