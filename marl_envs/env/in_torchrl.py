"""Our envs inside TorchRL's wrappers and collectors, which don't see the agents' flags."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torchrl.data import MultiStep
from torchrl.envs import EnvBase, Transform, TransformedEnv

from marl_envs.core.alignment import may_be_set
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTING, ALIVE, FAULTED, NEXT, SPAWNING, TimeStep, nested_key
from marl_envs.core.layout import Layout
from marl_envs.core.masks import passed_down
from marl_envs.core.state import DeclaresState, NotState
from marl_envs.env import deaths, internals, render
from marl_envs.env.creators import SharedBuffers

# TorchRL's wrapper lacks these, and would look them up in the env that it wraps.
_NOT_FORWARDED = """
    reset_rows step_rows copy_rows send recv current_input save_snapshot load_snapshot
""".split()  # noqa: SIM905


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


def note_wrapper(outer: Any, inner: EnvBase) -> None:
    """Called when `inner` becomes a submodule of `outer`, which is none of our envs."""
    env: Any = internals.innermost(inner)
    is_ours = isinstance(env, internals.EnvHooks)
    if is_ours and isinstance(outer, TransformedEnv):
        vars(env).setdefault("_outer", _Wrappers()).add(outer)
        lacking = (name for name in _NOT_FORWARDED if not hasattr(type(outer), name))
        vars(outer).update({name: partial(_refuse, name) for name in lacking})


class _Wrappers(NotState):
    """TorchRL's wrappers around an env, held weakly. A copy of the env goes without them."""

    def __init__(self) -> None:
        self.all: weakref.WeakSet[TransformedEnv] = weakref.WeakSet()
        self.unchecked: weakref.WeakSet[TransformedEnv] = weakref.WeakSet()

    def add(self, wrapper: TransformedEnv) -> None:
        self.all.add(wrapper)
        self.unchecked.add(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Wrappers, ()


_NO_WRAPPERS = _Wrappers()


def _wrappers_of(env: EnvBase) -> _Wrappers:
    wrappers: _Wrappers = vars(env).get("_outer", _NO_WRAPPERS)
    return wrappers


def _collectors_of(env: EnvBase) -> list[Any]:
    """A collector registers with the outermost env only."""
    found = (x.collector for x in (env, *_wrappers_of(env).all))
    return [collector for collector in found if collector is not None]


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


def restore_deaths(layout: Layout, own: TimeStep, data: TensorDictBase) -> None:
    """Put back the flags of `own` where a transform outside has wiped a dead agent's."""
    for level in layout.tree.below:
        if level.has_alive and own and may_be_set(own[level.done]):
            shown = {key: data.get(nested_key(key), None) for key in (*level.flags, level.alive)}
            if all(x is not None and x.shape == level.shape for x in shown.values()):
                flags = {key: own[key].to(shown[key].device) for key in level.flags}
                for key, value in deaths.erased_deaths(level, flags, shown).items():
                    data.set(nested_key(key), value)


def adapt_wrappers(env: EnvBase) -> None:
    """Called at a wrapper's reset, which a `PixelRenderTransform` makes before it first renders."""
    for wrapper in list(_wrappers_of(env).unchecked):
        for part in _transforms_of(wrapper):
            render.give_rows_their_pictures(part, env)


def check_wrapper(env: EnvBase, layout: Layout) -> None:
    """Warn once of what we can set right in the agents' flags only in some calls."""
    unchecked = _wrappers_of(env).unchecked
    if not unchecked:
        return
    parts = [part for wrapper in list(unchecked) for part in _transforms_of(wrapper)]
    unchecked.clear()
    if not layout.tree.below or _collectors_of(env):
        return
    theirs = (part for part in parts if not isinstance(part, DeclaresState))  # Ours see to it.
    if any(getattr(part, "max_steps", None) for part in theirs):
        warnings.warn(
            "TorchRL's TransformedEnv sets a step limit on a marl_envs env. The agents' flags show "
            "it in step_and_maybe_reset, but not after a plain step(), which a rollout ends with "
            "and TorchRL's batches call. Use marl_envs.TransformedEnv, or the env's max_steps.",
            stacklevel=2,
        )
    if any(path in layout.tree.levels for x in parts for path in deaths.groups_spread_over(x)):
        warnings.warn(
            "A transform in TorchRL's TransformedEnv overwrites the agents' flags, which erases "
            "their deaths after a plain step(). Drop it: a marl_envs env gives its agents the "
            "root's endings already.",
            stacklevel=2,
        )


def _transforms_of(wrapper: TransformedEnv) -> list[Transform]:
    transform = wrapper.transform
    return [] if transform is None else [x for x in transform.modules() if isinstance(x, Transform)]


def check_collector(env: EnvBase, layout: Layout) -> None:
    for collector in _collectors_of(env):
        # TorchRL takes these for observations, but the next input doesn't show how a step ended.
        endings = (key for key in layout.observed if key[-1] in (ALIVE, SPAWNING, ACTING, FAULTED))
        internals.keep_next(collector, chain(layout.flags, endings))
        postproc = getattr(collector, "postproc", None)
        if internals.numbers_alone(collector) and postproc is None:
            warnings.warn(
                "Each of these collectors numbers its trajectories from 0, so different episodes "
                "get the same id. Give collector i of n the postproc marl_envs.DistinctIds(i, n).",
                stacklevel=2,
            )
        if marks := getattr(collector, "set_truncated", False):
            internals.keep_own_flags(collector)
        if layout.tree.below and marks:
            warnings.warn(
                "A collector's set_truncated=True marks the end of a batch at the root only; the "
                "agents' flags stay unset there. Cut sequences by the root's flags as well.",
                stacklevel=2,
            )
        if isinstance(postproc, MultiStep) and any(key[1:] for key in layout.rewards):
            warnings.warn(
                "MultiStep adds up the root's reward alone, and stops at no agent's death. The "
                "agents' rewards are only shifted. Collect from AgentsAsBatch(env).",
                stacklevel=2,
            )
        if layout.tree.below and postproc is not None:
            _guard_postproc(collector, postproc, layout)


def _guard_postproc(collector: Any, postproc: Any, layout: Layout) -> None:
    """Scripts written for envs with no agents' flags put views of the root's in their place."""
    flags = [key for level in layout.tree.below for key in level.flags]
    keys = [nested_key((*root, *key)) for root in ((), (NEXT,)) for key in flags]
    if internals.keep_buffers_apart(collector, keys) and isinstance(postproc, torch.nn.Module):
        for module in postproc.modules():
            if deaths.groups_spread_over(module):
                deaths.KeepsDeaths(module)
