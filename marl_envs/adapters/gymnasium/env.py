"""`from_gymnasium`."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from marl_envs.adapters import factories
from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv, seeding_episodes, three_way
from marl_envs.adapters.gymnasium import native, vector
from marl_envs.adapters.gymnasium.agents import AgentsEngine
from marl_envs.adapters.gymnasium.atari import AtariEngine
from marl_envs.adapters.gymnasium.rows import RowsEngine
from marl_envs.adapters.gymnasium.single import read_rewards
from marl_envs.core.errors import InputError
from marl_envs.env.base import Env
from marl_envs.extras import loaded_classes, require

# Gymnasium's vector wrappers that go wrong when only some rows are reset, or change the results'
# form, with what to do instead.
_REFUSED_WRAPPERS = {
    ("stateful_observation", "NormalizeObservation"): "Use a transform such as VecNormV2",
    ("stateful_reward", "NormalizeReward"): "Use a transform such as VecNormV2",
    ("common", "RecordEpisodeStatistics"): "Use the RewardSum and StepCounter transforms",
    ("rendering", "RecordVideo"): "Wrap a single env",
    ("dict_info_to_list", "DictInfoToList"): "Leave it out",
    ("array_conversion", "ArrayConversion"): "Leave it out",
}


def from_gymnasium(
    env: Any,
    *,
    num_envs: int | None = None,
    num_workers: int = 0,
    seed: int | None = None,
    info_keys: Any = (),
    tuple_as_agents: bool | None = None,
    group_map: Any = None,
    seed_each_episode: bool | None = None,
) -> Env:
    """A Gymnasium env, with the keys "observation", "action" and "reward".

    One with Tuple spaces and a reward for each part has those keys in the group "agents".

    Args:
        env: a single env, for batch size `()`; a vector env in any autoreset mode; a function that
            makes a single env; or a list of such functions, one for each row.
        num_envs: the total number of rows to make with the function.
        num_workers: the number of worker processes to spread them over.
        seed: seeds every row. By default the envs keep their own random state.
        info_keys: what to keep under "info": names of single numbers, or names with their spaces.
        tuple_as_agents: whether the parts of Tuple spaces are agents. By default they are if a
            trial step gives a reward for each.
        group_map: for several agents, group names with their agents' names: "agent_0" and so on.
        seed_each_episode: whether every reset of a seeded row gets a seed. By default it does if a
            trial shows that the env takes one from the system when it is given none.
    """
    gymnasium = require("gymnasium", "gymnasium")
    choices = _Choices(three_way("tuple_as_agents", tuple_as_agents), group_map, seed_each_episode)
    settings = {"seed": seed, "info_keys": info_keys}
    rows: Callable[..., SimulatorEngine] = partial(_rows, choices=choices, **settings)
    if factories.is_factory(env):
        return factories.from_factories(rows, env, num_envs, num_workers)
    factories.require_no_counts("from_gymnasium", num_envs, num_workers)
    if not isinstance(env, gymnasium.vector.VectorEnv):
        return SimulatorEnv(rows([env], ()))
    if type(env) is gymnasium.vector.SyncVectorEnv:
        # Its own loop adds nothing but the autoreset, and can't leave a row out.
        return SimulatorEnv(rows(env.envs, (env.num_envs,), owner=env))
    if tuple_as_agents or group_map is not None:
        raise InputError(
            f"{type(env).__name__} holds one reward for each row, so it can't have several agents. "
            "Pass a function that makes single envs, with num_envs= and num_workers=."
        )
    engine = _vector_engine(env, settings)
    if seed_each_episode and isinstance(engine, AtariEngine | vector.UnknownVectorEngine):
        raise InputError(
            f"{type(env.unwrapped).__name__} can't have seed_each_episode=True. Pass a function "
            "that makes single envs, with num_envs=."
        )
    return SimulatorEnv(seeding_episodes(engine, seed_each_episode))


def make_gymnasium(
    name: str,
    num_envs: int,
    seed: int | None = None,
    device: Any = None,
    info_keys: Any = (),
    tuple_as_agents: bool | None = None,
    group_map: Any = None,
    seed_each_episode: bool | None = None,
    **options: Any,
) -> Env:
    gymnasium = require("gymnasium", "gymnasium")
    if name.startswith("ALE/") or "NoFrameskip" in name:
        require("ale_py", "atari")  # Importing it registers its games.

    def make() -> Any:
        try:
            return gymnasium.make(name, **deepcopy(options))
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            unknown = isinstance(error, gymnasium.error.UnregisteredEnv) and ":" not in name
            hint = (
                f" If a package registers it, name that too: 'gymnasium/PACKAGE:{name}'." * unknown
            )
            raise InputError(f"Can't make gymnasium/{name}: {error}{hint}") from error

    choices = _Choices(three_way("tuple_as_agents", tuple_as_agents), group_map, seed_each_episode)
    engine = partial(_rows, choices=choices, seed=seed, info_keys=info_keys, device=device)
    return factories.in_this_process(engine, [make] * num_envs)


class _Choices(NamedTuple):
    tuple_as_agents: bool | None
    group_map: Any
    seed_each_episode: bool | None


def _rows(
    envs: list[Any], size: tuple[int, ...], choices: _Choices, owner: Any = None, **settings: Any
) -> SimulatorEngine:
    gymnasium = require("gymnasium", "gymnasium")
    for env in envs:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise InputError(
                "The function must make a single env. For vector envs in workers, use "
                "ParallelEnv(n, lambda: from_gymnasium(vector_env_factory()))."
            )
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"from_gymnasium takes a gymnasium.Env, a vector env or a function that makes an "
                f"env; got {type(env).__name__}. For an id, use make('gymnasium/ID')."
            )
        if hasattr(env.unwrapped, "_reset_idx"):
            raise InputError("This is a batched Isaac Lab env. Use from_isaaclab.")
    several, settings["objectives"] = read_rewards(envs[0], choices.tuple_as_agents)
    if choices.group_map is not None and not several:
        raise InputError(
            "group_map is for an env of several agents, and this one is read as one. Leave it out, "
            "or set tuple_as_agents=True."
        )
    engine = partial(AgentsEngine, group_map=choices.group_map) if several else RowsEngine
    return seeding_episodes(engine(envs, size, owner, **settings), choices.seed_each_episode)


def _vector_engine(env: Any, settings: dict[str, Any]) -> SimulatorEngine:
    stock = require("gymnasium.vector", "gymnasium")
    base, size = env.unwrapped, (env.num_envs,)
    _check_wrappers(env)
    if isinstance(base, loaded_classes("envpool.python.envpool", "EnvPoolMixin")):
        raise InputError("This is an EnvPool pool. Use from_envpool, with no wrapper.")
    if isinstance(base, stock.SyncVectorEnv | stock.AsyncVectorEnv):
        vector.check_stock(base, settings["info_keys"])
        return vector.VectorEngine(env, **settings)
    if isinstance(base, loaded_classes("ale_py.vector_env", "AtariVectorEnv")):
        return AtariEngine(env, **settings)
    if type(env) in loaded_classes("gymnasium.envs.classic_control.cartpole", "CartPoleVectorEnv"):
        return native.CartPoleEngine(env, **settings)
    functional = loaded_classes("gymnasium.envs.functional_jax_env", "FunctionalJaxVectorEnv")
    if isinstance(base, functional):
        return RowsEngine(native.single_envs(env), size, env, **settings)
    # Our own export says so. The trial resets one row, which there may be one agent of several.
    if base.metadata.get("honours_reset_mask") or native.honours_reset_mask(env):
        return vector.UnknownVectorEngine(env, **settings)
    return RowsEngine([native.OneRow(env, row) for row in range(*size)], size, env, **settings)


def _check_wrappers(env: Any) -> None:
    while env is not env.unwrapped:
        for (module, name), fix in _REFUSED_WRAPPERS.items():
            if isinstance(env, loaded_classes(f"gymnasium.wrappers.vector.{module}", name)):
                raise InputError(
                    f"The vector wrapper {name} can't be used where rows are reset one by one and "
                    f"read as NumPy arrays. {fix}."
                )
        env = env.env
