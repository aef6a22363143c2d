"""Help with testing envs and the code that uses them."""

from marl_envs.testing.counting import CountingEnv
from marl_envs.testing.cuda import compile_for_cuda

__all__ = ["CountingEnv", "compile_for_cuda"]
