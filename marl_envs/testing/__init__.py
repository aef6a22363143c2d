"""Help with testing envs and the code that uses them."""

from marl_envs.testing.counting import CountingEnv

__all__ = ["CountingEnv"]
