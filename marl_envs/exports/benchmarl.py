"""`to_benchmarl`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torchrl.data import Composite
from torchrl.envs import EnvBase, RewardSum

from marl_envs.core import keys
from marl_envs.core.errors import InputError
from marl_envs.env.render import can_render
from marl_envs.exports.base import Picklable, subclass
from marl_envs.exports.benchmarl_view import BenchmarlView, is_discrete
from marl_envs.extras import require
from marl_envs.registry import make, takes_option
from marl_envs.transforms.env import TransformedEnv
from marl_envs.transforms.time_limit import known_time_limit, time_limit

if TYPE_CHECKING:
    from marl_envs.env.base import Env

_SET_BY_EXPERIMENT = {
    "num_envs": "on_policy_n_envs_per_worker and off_policy_n_envs_per_worker in its config",
    "seed": "its seed",
    "device": "sampling_device in its config",
}
_CONTINUOUS = "continuous_actions"
# BenchMARL evaluates for a fixed number of steps, so an env that states no limit is given one.
_VMAS_LIMIT, _OTHER_LIMIT = 100, 1000


def to_benchmarl(id: str, *, flatten_observations: bool = True, **options: Any) -> Any:
    """A task for BenchMARL's `Experiment` and `Benchmark`.

    Args:
        id: one of `list_envs()`.
        flatten_observations: each observation becomes a vector. Pass False for a CNN.
        options: as for `make`, such as `max_steps`, `num_workers` and the env's own.

    Example:
        Experiment(task=to_benchmarl("mpe/simple_spread", N=4), algorithm_config=..., ...)
    """
    for name in options.keys() & _SET_BY_EXPERIMENT.keys():
        raise InputError(f"The experiment chooses {name}. Set {_SET_BY_EXPERIMENT[name]}.")
    kind = subclass(BenchmarlTask, require("benchmarl.environments", "benchmarl").TaskClass)
    return kind(id, flatten_observations, options)


class BenchmarlTask(Picklable):
    """One of our envs as a BenchMARL `TaskClass`. Its `config` has the options of `make`."""

    config: dict[str, Any]

    def __init__(self, id: str, flatten: bool, options: dict[str, Any]) -> None:
        self.id, self._flatten = id, flatten
        self._has_both_kinds = takes_option(id, _CONTINUOUS)
        if id.startswith("vmas/") and options.get("max_steps") is None:
            options = {**options, "max_steps": _VMAS_LIMIT}
        super().__init__(id.replace("/", "_"), options)  # The name is a part of folders' names.
        self._outline()  # Bad options are refused here, and not deep in an experiment.

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any
    ) -> Callable[[], EnvBase]:
        options = copy.deepcopy(self.config)
        if self._has_both_kinds:
            options.setdefault(_CONTINUOUS, continuous_actions)
        if options.get("num_workers"):  # The env for evaluation has a number of rows of its own.
            options["num_workers"] = math.gcd(options["num_workers"], num_envs)
        make_env = partial(make, self.id, num_envs, seed=seed, device=device, **options)
        return partial(_viewed, make_env, self._flatten, self._outline()[0] is None)

    def supports_continuous_actions(self) -> bool:
        return self._is_open() or not all(self._outline()[1])

    def supports_discrete_actions(self) -> bool:
        return self._is_open() or all(self._outline()[1])

    def max_steps(self, env: EnvBase) -> int:
        return self._outline()[0] or _OTHER_LIMIT

    def has_render(self, env: EnvBase) -> bool:
        return self._outline()[2]

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return dict(env.group_map)

    def observation_spec(self, env: EnvBase) -> Composite:
        return self._in_groups(env, keys.OBSERVATION)

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        return self._in_groups(env, keys.ACTION_MASK)

    def info_spec(self, env: EnvBase) -> Composite | None:
        return self._in_groups(env, keys.INFO)

    def state_spec(self, env: EnvBase) -> Composite | None:
        spec = env.full_observation_spec_unbatched
        return Composite({keys.STATE: spec[keys.STATE]}) if keys.STATE in spec else None

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    def get_reward_sum_transform(self, env: EnvBase) -> RewardSum:
        """The stock one counts on one reward for each group, and on none for the team."""
        return RewardSum(reset_keys=[keys.RESET] * len(env.reward_keys))

    @staticmethod
    def env_name() -> str:
        return "marl_envs"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        return self.id, self._flatten, self.config

    def _is_open(self) -> bool:
        """Whether the experiment may choose the kind of action."""
        return self._has_both_kinds and _CONTINUOUS not in self.config

    def _outline(self) -> tuple[int | None, list[bool], bool]:
        """The time limit, which groups choose, and whether it renders, from an env of one row."""
        known = vars(self).get("_known")
        if known is None or known[0] != repr(self.config):  # Users edit a task's config.
            elsewhere = "num_workers", "backend", "worker_options"
            options = {name: x for name, x in self.config.items() if name not in elsewhere}
            with make(self.id, 1, **options) as env:
                limit = self.config.get("max_steps") or known_time_limit(env)
                layout = BenchmarlView(env, self._flatten)._boundary.layout
                known = repr(self.config), (limit, is_discrete(layout), can_render(env))
            self._known = known
        return known[1]

    def _in_groups(self, env: EnvBase, name: str) -> Composite | None:
        whole = env.full_observation_spec_unbatched
        groups = [group for group in env.group_map if name in whole[group]]
        found = {x: Composite({name: whole[x, name]}, shape=whole[x].shape) for x in groups}
        return Composite(found, device=whole.device).clone() if found else None


def _viewed(make_env: Callable[[], Env], flatten: bool, needs_limit: bool) -> EnvBase:
    env = make_env()
    return BenchmarlView(
        TransformedEnv(env, time_limit(_OTHER_LIMIT)) if needs_limit else env, flatten
    )
