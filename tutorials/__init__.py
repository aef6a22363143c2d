"""Runnable lessons: `python -m tutorials.NAME`."""
