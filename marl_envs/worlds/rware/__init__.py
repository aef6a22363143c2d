"""The robot warehouse: robots carry requested shelves to a goal."""
