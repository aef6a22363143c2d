"""`to_rsl_rl`."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Bounded, Unbounded
from torchrl.envs import EnvBase

from marl_envs.core import keys, rules
from marl_envs.core.errors import InputError
from marl_envs.core.keys import OBSERVATION_VALID, ROOT, Key, TimeStep, show, whole_number
from marl_envs.core.layout import Layout
from marl_envs.core.masks import ended_rows, masks_of
from marl_envs.core.validation import conform
from marl_envs.env.modes import outside_inference
from marl_envs.exports.base import Export, lost_if_interrupted, subclass
from marl_envs.exports.driver import Driver
from marl_envs.exports.features import entries_under, features
from marl_envs.exports.roles import observed_entries
from marl_envs.extras import require
from marl_envs.transforms.time_limit import known_time_limit

_ACTOR, _CRITIC = "policy", "critic"  # Isaac Lab's names
_VALID: Key = (OBSERVATION_VALID,)


def to_rsl_rl(env: EnvBase, *, max_episode_length: int | None = None) -> Any:
    """`env` as an rsl_rl `VecEnv`, with a row for each agent of each simulation.

    Args:
        env: any `EnvBase` with continuous actions, and a single agent or one group of like agents.
        max_episode_length: for a runner's `init_at_random_ep_len`, if the env doesn't state it.
    """
    return subclass(RslRlEnv, require("rsl_rl.env", "rsl-rl").VecEnv)(env, max_episode_length)


class RslRlEnv(Export):
    """A marl_envs env as an rsl_rl vector env. Rows reset within the step."""

    @outside_inference
    def __init__(self, env: EnvBase, max_episode_length: int | None) -> None:
        self._attach(Driver(env, agent_rows=True))
        layout = self._layout = self._driver.layout
        self._action, self._reward = _only_action(layout), _only_reward(layout)
        self._groups = _observation_groups(layout)
        self.num_envs, self.device = layout.batch_size.numel(), layout.device
        self.num_actions = layout.actions[self._action].shape.numel() // self.num_envs
        self.cfg = {"env": repr(env)}
        if max_episode_length is not None:
            max_episode_length = whole_number("max_episode_length", max_episode_length, 1)
        self._limit = max_episode_length or known_time_limit(env)
        self._lengths = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self._steps_left: Tensor | None = None  # by simulation, of episodes that are cut short

    @property
    def max_episode_length(self) -> int:
        if self._limit is None:
            raise InputError("The env states no time limit. Pass to_rsl_rl max_episode_length=.")
        return self._limit

    @property
    def episode_length_buf(self) -> Tensor:
        """The steps of each row's episode. If you set it, those episodes end that much sooner."""
        return self._lengths

    @episode_length_buf.setter
    @outside_inference
    def episode_length_buf(self, lengths: Tensor) -> None:
        form = self._lengths.shape, torch.int64, self.device
        lengths = conform(lengths, ("episode_length_buf",), form, InputError)
        limit = self.max_episode_length
        self._start()
        # A simulation goes by its first agent.
        first = lengths.reshape(self._driver.sim_count, -1)[:, :1]
        self._lengths = first.repeat_interleave(self.num_envs // len(first))
        self._steps_left = (limit - first).clamp(min=1)

    @outside_inference
    def get_observations(self) -> TensorDict:
        self._start()
        return self._observations(self._driver.current)

    @outside_inference
    def reset(self, seed: int | None = None) -> tuple[TensorDict, dict[str, Any]]:
        """Start a new episode in every row."""
        first = self._driver.restart(seed=seed)
        self._lengths, self._steps_left = torch.zeros_like(self._lengths), None
        return self._observations(first), {}

    @outside_inference
    @lost_if_interrupted
    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """`actions` is `(num_envs, num_actions)`, and is clamped to the env's bounds."""
        if not self._driver.failed:  # A restart would join two episodes.
            self._start()
        before, given = self._driver.current, self._actions(actions)
        if self._steps_left is None:
            after, first, _ = self._driver.step_and_reset_flat(given)
        else:
            after, first = self._step_with_head_start(given, self._steps_left)
        done, terminated = (self._column(after[name,]) for name in (keys.DONE, keys.TERMINATED))
        absent = ~self._column(before[keys.ALIVE,]) if (keys.ALIVE,) in before else done & False
        # An empty place keeps the flags of its last life, and has no value to bootstrap from.
        time_outs = rules.and_not(rules.implied_truncated(done, terminated), absent)
        extras = {"time_outs": time_outs, "absent": absent}
        if (keys.FAULTED,) in after:
            extras[keys.FAULTED] = self._column(after[keys.FAULTED,]).clone()
        if _VALID not in after or after[_VALID].all():
            extras["final_obs"] = self._observations(after)
        self._lengths = torch.where(done, 0, self._lengths + 1)
        rewards = self._column(after[self._reward]).to(torch.float32, copy=True)
        return self._observations(first), rewards, done.long(), extras

    def _start(self) -> None:
        """A runner never resets. If the env has been used elsewhere since, the driver refuses."""
        if not self._driver.engine.current:
            self.reset()

    def _step_with_head_start(self, given: TimeStep, left: Tensor) -> tuple[TimeStep, TimeStep]:
        driver, tree = self._driver, self._layout.tree
        after = driver.step_flat(given, None)
        left = torch.where(ended_rows(driver.sims.layout.tree, driver.sims.current), -1, left - 1)
        self._steps_left = left if (left > 0).any() else None
        cut = (left == 0).repeat_interleave(self.num_envs // len(left)).view(tree.row_shape)
        done = after[keys.DONE,] | cut
        return {**after, (keys.DONE,): done}, driver.reset_flat(masks_of(tree, {ROOT: done}))

    def _actions(self, actions: Tensor) -> TimeStep:
        spec = self._layout.actions[self._action]
        form = torch.Size((self.num_envs, self.num_actions)), spec.dtype, self.device
        # A copy, since a runner's tensors are of inference mode.
        action = conform(actions, self._action, form, InputError).reshape(spec.shape).clone()
        if isinstance(spec, Bounded):  # What isn't finite stays so, and is refused.
            action = torch.where(action.isfinite(), action.clamp(spec.low, spec.high), action)
        return {self._action: action}

    def _observations(self, time_step: TimeStep) -> TensorDict:
        specs, rank = self._layout.observations, len(self._layout.batch_size)
        groups = {}
        for name, parts in self._groups.items():
            flat = len(parts) > 1 or name in (_ACTOR, _CRITIC)
            values = [features(time_step[key], specs[key], rank, flat) for key in parts]
            groups[name] = torch.cat(values, -1).flatten(0, rank - 1)
        return TensorDict(groups, [self.num_envs], device=self.device)

    def _column(self, value: Tensor) -> Tensor:
        return value.reshape(self.num_envs)


def _observation_groups(layout: Layout) -> dict[str, list[Key]]:
    """Each named part of the observation, and what the actor and the critic take by default."""
    entries = entries_under(layout.observations, ROOT)
    seen, groups = observed_entries(entries), dict[str, list[Key]]()
    for route, key in seen.items():
        groups.setdefault(route[0] if route else _ACTOR, []).append(key)
    groups.setdefault(_ACTOR, [key for route, key in seen.items() if route[:1] != (_CRITIC,)])
    state = [key for route, key in entries.items() if route[0] == keys.STATE]
    return {_CRITIC: state, **groups} if state else groups


def _only_action(layout: Layout) -> Key:
    (key, spec), *others = layout.actions.items()
    if others or not (isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point):
        got = ", ".join(f"{show(k)}, a {type(x).__name__}" for k, x in layout.actions.items())
        raise InputError(
            f"rsl_rl takes one continuous action; this env has {got}. Make it with "
            "continuous_actions=True if it has that option, or use to_sb3 or to_skrl."
        )
    return key


def _only_reward(layout: Layout) -> Key:
    top = layout.tree.levels.get(ROOT)
    if top is None or top.shape != layout.tree.row_shape:
        raise InputError("rsl_rl needs one 'done' flag for each row, at the root.")
    found: list[Key] = [(keys.REWARD,)] if (keys.REWARD,) in layout.rewards else [*layout.rewards]
    if len(found) != 1 or layout.rewards[found[0]].shape.numel() != layout.batch_size.numel():
        raise InputError(
            "rsl_rl takes one number as an agent's reward. Combine the env's into 'reward' with a "
            "transform, such as TorchRL's LineariseRewards."
        )
    return found[0]
