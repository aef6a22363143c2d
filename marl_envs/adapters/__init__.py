"""Simulators in."""
