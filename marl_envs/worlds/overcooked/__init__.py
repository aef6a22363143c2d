"""Overcooked: cooks share a kitchen, and serve soups."""
