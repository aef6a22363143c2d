"""Hanabi: players see all cards but their own, and build fireworks together."""
