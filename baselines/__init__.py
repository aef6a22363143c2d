"""MAPPO and QMIX for the built-in worlds: proofs and starting points. See docs/learning.md."""
