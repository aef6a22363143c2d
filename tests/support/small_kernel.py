"""A `KernelEnv` around a hook or two, and what such tests share."""

import math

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


def all_of_math(row):
    x, y, out = row.x[0], row.x[1], row.out
    out[0] = math.sin(x) + math.cos(x) + math.tan(x) + math.asin(x) + math.acos(x) + math.atan(x)
    out[1] = math.sinh(x) + math.cosh(x) + math.tanh(x) + math.asinh(x) + math.acosh(y)
    out[2] = math.exp(x) + math.expm1(x) + math.log(y) + math.log1p(x) + math.log2(y)
    out[3] = math.hypot(x, y) + math.atan2(x, y) + math.pow(x, y) + x**y + x**row.n + x % y + x // y
    out[4] = math.erf(x) + math.erfc(x) + math.gamma(y) + math.lgamma(y) + math.atanh(x)
    out[5] = math.floor(x) + math.ceil(x) + math.trunc(x) + round(x) + round(x, 2) + math.log10(y)
    out[6] = math.copysign(x, y) + math.ldexp(x, row.n) + math.frexp(x)[0] + math.nextafter(x, y)
    out[7] = math.degrees(x) + math.gcd(row.n, 6) + math.isnan(x) + math.sqrt(y) + math.exp2(x)
    out[8] = np.exp(x) + np.arctan2(x, y) + np.cbrt(y) + np.sign(x) + np.rint(x) + np.fmod(x, y)
    out[9] = row.random.normal() + out.sum() + out.argmax() + out.min() + out.mean()
    out[1:] = out[:-1]
    out[:] = out[::-1]


def line_marked(function):
    """How an error names the first line from `function` on that ends in `# here`."""
    code = function.__code__
    with open(code.co_filename, encoding="utf-8") as file:
        lines = list(enumerate(file, 1))[code.co_firstlineno :]
    return f'"{code.co_filename}", line {next(at for at, text in lines if "# here" in text)}'
