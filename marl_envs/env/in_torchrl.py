"""Our envs inside TorchRL's wrappers and collectors, which don't see the agents' flags."""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv

from marl_envs.core.errors import InputError
from marl_envs.core.keys import nested_key
from marl_envs.core.layout import Layout
from marl_envs.core.masks import passed_down
from marl_envs.env import internals

# TorchRL's wrapper lacks these, and would look them up in the env that it wraps.
_NOT_FORWARDED = """
    reset_rows step_rows copy_rows send recv current_input save_snapshot load_snapshot
""".split()  # noqa: SIM905


class SharedBuffers(OrderedDict[str, Any]):
    """What an `EnvCreator` copies into every env that it makes. Snapshots would make twins."""


def holds_only_buffers(env: EnvBase, state: Any) -> bool:
    """Whether `state` is TorchRL's kind of `state_dict`, and no snapshot."""
    if isinstance(state, SharedBuffers):
        return True
    if env.collector is None or not isinstance(state, Mapping) or "format" in state:
        return False
    warnings.warn(
        "A collector's state_dict() has no simulator state, so the env goes on from where it "
        "is. To resume a run, save state['env_state_dict'] = env.state_dict() too.",
        stacklevel=4,
    )
    return True


def note_wrapper(outer: Any, env: EnvBase) -> None:
    """Called when `env` becomes a submodule of `outer`, which is none of our envs."""
    if isinstance(outer, TransformedEnv):
        vars(env).setdefault("_outer", _Outer()).add(outer)
        lacking = (name for name in _NOT_FORWARDED if not hasattr(type(outer), name))
        vars(outer).update({name: partial(_refuse, name) for name in lacking})


class _Outer(weakref.WeakSet[Any]):
    """The wrappers around an env, a transform's `parent` among them. A copy goes without them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Outer, ()


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(
        f"TorchRL's TransformedEnv would pass {name} on to the env inside it, and so skip its "
        "transforms. Use marl_envs.TransformedEnv."
    )


def pass_endings_down(layout: Layout, after: TensorDictBase) -> None:
    """Give the agents in `after` an ending that was added to the root from outside."""
    tree = layout.tree
    keys = [key for level in tree.levels.values() for key in level.flags]
    keys += [level.alive for level in tree.below if level.has_alive]
    keys += [level.spawning for level in tree.below if level.spawns]
    time_step = {key: after.get(nested_key(key), None) for key in keys}
    # An outer transform may have renamed, dropped or reshaped them.
    if all(x is not None and x.shape == layout.observed[key].shape for key, x in time_step.items()):
        for key, value in passed_down(tree, time_step).items():
            after.set(nested_key(key), value)


def check_wrapper(env: EnvBase, layout: Layout) -> None:
    """Warn once about an outer step limit: only some calls let us pass it down."""
    wrappers = vars(env).pop("_outer", None)
    if not wrappers or not layout.tree.below or env.collector is not None:
        return
    parts = (part for wrapper in wrappers for part in wrapper.transform.modules())
    if any(getattr(part, "max_steps", None) for part in parts):
        warnings.warn(
            "TorchRL's TransformedEnv sets a step limit on a marl_envs env. The agents' flags show "
            "the limit in collectors and step_and_maybe_reset, but not after a plain step(), which "
            "a rollout ends with. Use marl_envs.TransformedEnv, or the env's max_steps.",
            stacklevel=2,
        )


def check_collector(env: EnvBase, layout: Layout) -> None:
    collector = env.collector
    if collector is None:
        return
    if internals.numbers_alone(collector) and getattr(collector, "postproc", None) is None:
        warnings.warn(
            "Each of these collectors numbers its trajectories from 0, so different episodes get "
            "the same id. Give collector i of n the postproc marl_envs.DistinctIds(i, n).",
            stacklevel=2,
        )
    if layout.tree.below and getattr(collector, "set_truncated", False):
        warnings.warn(
            "A collector's set_truncated=True marks the end of a batch at the root only; the "
            "agents' flags stay unset there. Cut sequences by the root's flags as well.",
            stacklevel=2,
        )
