"""Whole episodes and lives."""
