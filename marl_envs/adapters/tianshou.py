"""`from_tianshou`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, ClassVar

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.base import SimulatorEnv, arguments_by_row, seeding_episodes
from marl_envs.adapters.gymnasium.single import read_rewards, single_env_reseeds
from marl_envs.adapters.render import guarded_frame, own_frame, require_rgb_mode
from marl_envs.adapters.reseeding import reseeds_itself
from marl_envs.adapters.single_agent import SingleAgentEngine, common_spaces
from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import InputError
from marl_envs.env.base import Env
from marl_envs.env.render import Image
from marl_envs.extras import require


def from_tianshou(
    env: Any, *, seed: int | None = None, info_keys: Any = (), seed_each_episode: bool | None = None
) -> Env:
    """A Tianshou vector env, with batch size `(len(env),)`.

    Args:
        env: the vector env. Step and reset it only through the env returned.
        seed: seeds every row. By default the envs keep their own random state.
        info_keys: as for `from_gymnasium`.
        seed_each_episode: as for `from_gymnasium`.
    """
    if not isinstance(env, require("tianshou.env", "tianshou").BaseVectorEnv):
        raise InputError(
            f"from_tianshou takes a vector env such as DummyVectorEnv; got {type(env).__name__}."
        )
    if env.is_async:
        raise InputError(
            "This vector env is asynchronous: each call returns whichever rows are ready, and a "
            "step here is of all rows. Leave wait_num and timeout out."
        )
    with suppress(AttributeError):
        if any(env.get_env_attr("agent_idx")):
            raise InputError("This vector env holds PettingZoo games. Use from_pettingzoo.")
    return SimulatorEnv(seeding_episodes(_TianshouEngine(env, seed, info_keys), seed_each_episode))


class _TianshouEngine(SingleAgentEngine):
    STATE: ClassVar = {"simulator": "simulator"}
    takes_options = True

    def __init__(self, env: Any, seed: int | None, info_keys: Any) -> None:
        objectives = _objectives(env)
        super().__init__(
            (len(env),), common_spaces(_spaces(env)), seed, info_keys, objectives=objectives
        )
        self.simulator = env

    def settings(self) -> dict[str, Any]:
        return arguments_by_row(getattr(x, "env", None) for x in _base(self.simulator).workers)

    def reseeds_itself(self, row: int) -> bool:
        base, options = _base(self.simulator), self.options_for(row)
        if hasattr(single := getattr(base.workers[row], "env", None), "unwrapped"):
            return single_env_reseeds(single, options)

        def reset(seed: int | None) -> Any:
            return base.reset([row], **({} if seed is None else {"seed": seed}), **options)[0]

        return reseeds_itself(base, reset)

    def reset_rows(self, rows: Array) -> Arrays:
        arrays = self.observations()
        # One call gives all of its rows the same seed and options.
        own = {row: self.take_arguments(row) for row in rows.tolist()}
        own = {row: {k: x for k, x in given.items() if x is not None} for row, given in own.items()}
        calls = [([row], arguments) for row, arguments in own.items() if arguments]
        others = [row for row, arguments in own.items() if not arguments]
        for ids, arguments in [*calls, (others, {})] if others else calls:
            for result in zip(ids, *self.simulator.reset(ids, **arguments), strict=True):
                self.write_row(arrays, *result)
        return arrays

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        arrays, ids = self.observations(), rows.tolist()
        chosen = self.actions.by_row([array[rows] for array in actions.values()])
        observations, *results, infos = self.simulator.step(chosen, ids)
        for result in zip(ids, observations, infos, strict=True):
            self.write_row(arrays, *result)
        return {**arrays, **self.results(rows, *results)}

    def render(self, row: int) -> Image:
        base = _base(self.simulator)
        worker = base.workers[row]
        if hasattr(getattr(worker, "env", None), "unwrapped"):
            return own_frame(worker.env)
        name = f"The env in the {type(base).__name__}"
        require_rgb_mode(name, base.get_env_attr("render_mode", row)[0])
        return guarded_frame(name, worker.render)

    def close(self) -> None:
        if not _base(self.simulator).is_closed:
            self.simulator.close()


def _base(env: Any) -> Any:
    return _base(env.venv) if hasattr(env, "venv") else env


def _objectives(env: Any) -> int:
    """Only of envs in this process, since a wrapper may have made a number of the vector."""
    single = getattr(_base(env).workers[0], "env", None)
    return read_rewards(single, False)[1] if hasattr(single, "get_wrapper_attr") else 1


def _spaces(env: Any) -> list[tuple[Any, Any]]:
    singles: list[Any] = [getattr(worker, "env", None) for worker in _base(env).workers]
    if all(hasattr(single, "observation_space") for single in singles):
        # Asked for its spaces, a DummyVectorEnv gives those under its envs' wrappers.
        return [(single.observation_space, single.action_space) for single in singles]
    return list(zip(env.observation_space, env.action_space, strict=True))
