"""A `KernelEnv` around a hook or two."""

import numpy as np
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, KernelEnv


def nothing(row):
    pass


def small(on_step=nothing, observe=nothing, size=3, groups=None, on_reset=nothing, **settings):
    hooks = {"on_reset": on_reset, "on_step": on_step, "observe": observe}
    kind = type("Small", (KernelEnv,), {name: staticmethod(x) for name, x in hooks.items()})
    settings = {"variables": {"x": np.zeros(2), "n": 0}, "constants": {"c": 1.0}, **settings}
    return kind(groups or {"a": Group(2, Unbounded(1), Categorical(3))}, size, **settings)


def line_marked(function):
    """How an error names the first line from `function` on that ends in `# here`."""
    code = function.__code__
    with open(code.co_filename, encoding="utf-8") as file:
        lines = list(enumerate(file, 1))[code.co_firstlineno :]
    return f'"{code.co_filename}", line {next(at for at, text in lines if "# here" in text)}'
