"""Key names, and the flat form in which data travels between layers."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from torch import Tensor

from marl_envs.core.errors import InputError

# A path in a TensorDict. An int picks one agent of a group whose agents differ in shape.
Key = tuple[str | int, ...]

# One moment of a batch. A tensor in a time step is never written to, so that any layer may keep or
# share it; copies are made where data meets users' code. A `NonTensor` spec has a tensordict
# object in its tensor's place.
TimeStep = dict[Key, Tensor]

ROOT: Key = ()
DONE = "done"
TERMINATED = "terminated"
TRUNCATED = "truncated"
FLAGS = (DONE, TERMINATED, TRUNCATED)
ALIVE = "alive"
DEAD = "dead"
SPAWNING = "spawning"
FAULTED = "faulted"
IS_INIT = "is_init"
OBSERVATION_VALID = "observation_valid"  # false where a simulator has lost a last observation
ACTING = "acting"
ACTION = "action"
ACTION_MASK = "action_mask"
MASK = "mask"  # false on the steps of a batch that are padding or frozen
INFO = "info"
INFO_VALID = "info_valid"  # beside a simulator's "info": which entries it gave
LIFE_ID = "life_id"
NEXT_LIFE = 2**32  # what the ids of one place's successive lives differ by
OBSERVATION = "observation"
REWARD = "reward"
TEAM_REWARD = "team_reward"  # the root's reward, where an agent's own has taken that name
STATE = "state"
NEXT = "next"
RESET = "_reset"
STEP = "_step"
OWN_FLAGS = ("collector", "unmarked")  # those of "next", as they were before `set_truncated`


def as_key(key: Any) -> Key:
    """A user's key, a string or nested tuples of strings, as a flat tuple."""
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple) or not key:
        raise InputError(f"A key is a string or a tuple of strings; got {key!r}.")
    return tuple(part for item in key for part in as_key(item))


def as_keys(keys: Any) -> list[Key]:
    """One key or a list of keys, as a list."""
    return [as_key(key) for key in (keys if isinstance(keys, list) else [keys])]


def nested_key(key: Key) -> Any:
    """The key as users write it: no agent index, and no tuple around a single name."""
    names = tuple(part for part in key if isinstance(part, str))
    return names[0] if len(names) == 1 else names


def show(key: Key) -> str:
    agents = "".join(f" of agent {part}" for part in key if isinstance(part, int))
    return f"{nested_key(key)!r}{agents}"


def is_under(key: Key, path: Key) -> bool:
    return key[: len(path)] == path


def whole_number(name: str, value: Any, least: int) -> int:
    """A count given by a user, checked."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)
