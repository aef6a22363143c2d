"""Checks the values of a world's options."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from marl_envs.core.errors import InputError


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def share(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value <= 1:
        raise InputError(f"{name} must be a number from 0 to 1; got {value!r}.")
    return float(value)


def finite(name: str, value: Any) -> float:
    if not is_number(value) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number; got {value!r}.")
    return float(value)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
