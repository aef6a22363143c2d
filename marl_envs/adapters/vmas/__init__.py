"""VMAS. Nothing here imports torch or VMAS until an env is made."""
