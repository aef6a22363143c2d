"""What JaxMARL's API leaves out, by family: why an episode ends, and whose turn it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxmarl import environments as envs
from jaxmarl.environments.smax import smax_env
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX

from marl_envs.core import rules
from marl_envs.core.errors import InputError, suggest

_BRAX_NAMES = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")


class Transition(NamedTuple):
    """One step of one row."""

    before: Any
    actions: Any  # by agent
    after: Any
    dones: Any  # an array, in the order of the agents
    over: Any  # JaxMARL's "__all__"
    steps: Any  # of the episode, with this one


class Family:
    """For an env of which only the API is known."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def out_of_time(self, step: Transition) -> Any:
        """Read only on an episode's last step, as is `terminated`."""
        limit = getattr(self.env, "max_steps", None)
        return jnp.bool_(False) if limit is None else rules.out_of_time(step.steps, limit)

    def terminated(self, step: Transition, dead: Any) -> Any:
        return ~self.out_of_time(step)

    def deaths(self, step: Transition) -> Any:
        """On the last step every agent is done, which is the episode's ending and no death."""
        return rules.and_not(step.dones, step.over)

    def acting(self, state: Any) -> Any:
        """Whose turn it is; None if all act at once."""

    def masks(self, state: Any) -> Any:
        for name in "get_avail_actions", "get_legal_moves":
            try:
                return getattr(self.env, name)(state) if hasattr(self.env, name) else {}
            except NotImplementedError:
                continue
        return {}

    def actions(self, by_agent: dict[Any, Any]) -> Any:
        return by_agent


class _Timed(Family):
    """Only the clock ends an episode."""

    def out_of_time(self, step: Transition) -> Any:
        return jnp.bool_(True)


class _TwoPlayerStorm(_Timed):
    def actions(self, by_agent: dict[Any, Any]) -> Any:
        return tuple(by_agent.values())


class _Smax(Family):
    def out_of_time(self, step: Transition) -> Any:
        return rules.out_of_time(_units(step.before).step, self.env.max_steps)

    def terminated(self, step: Transition, dead: Any) -> Any:
        alive, allies = _units(step.after).unit_alive, self.env.num_allies
        return ~(alive[:allies].any() & alive[allies:].any())

    def deaths(self, step: Transition) -> Any:
        return step.dones


class _Hanabi(Family):
    def acting(self, state: Any) -> Any:
        return jnp.arange(self.env.num_agents) == state.seat_order[state.cur_player_idx.argmax()]


class _SwitchRiddle(Family):
    def terminated(self, step: Transition, dead: Any) -> Any:
        chosen = jnp.stack(list(step.actions.values()))[step.before.agent_in_room]
        return chosen == self.env.game_actions["TELL"]

    def acting(self, state: Any) -> Any:
        return jnp.arange(self.env.num_agents) == state.agent_in_room


class _JaxNav(Family):
    def terminated(self, step: Transition, dead: Any) -> Any:
        return dead.all()

    def deaths(self, step: Transition) -> Any:
        return step.dones & (step.after.move_term | step.after.goal_reached)


class _Brax(Family):
    def __init__(self, env: Any) -> None:
        if env.auto_reset:
            raise InputError(
                f"{type(env).__name__} resets inside step_env, which loses last observations. Make "
                "it with auto_reset=False."
            )
        super().__init__(env)

    def out_of_time(self, step: Transition) -> Any:
        return step.after.info["truncation"] != 0


_FAMILIES: list[tuple[Any, type[Family]]] = [
    (envs.InTheGrid_2p, _TwoPlayerStorm),
    ((envs.InTheGrid, envs.InTheMatrix, envs.CoinGame), _Timed),
    ((envs.SMAX, EnemySMAX), _Smax),
    (envs.Hanabi, _Hanabi),
    (envs.SwitchRiddle, _SwitchRiddle),
    (envs.JaxNav, _JaxNav),
    (envs.mabrax.mabrax_env.MABraxEnv if envs.MABRAX_AVAILABLE else (), _Brax),
]


def family_of(env: Any) -> Family:
    """The particle worlds and Overcooked need none: they end by their `max_steps` alone."""
    return next((own for kinds, own in _FAMILIES if isinstance(env, kinds)), Family)(env)


def arguments_for(name: str, options: dict[str, Any], max_steps: int | None) -> dict[str, Any]:
    """For `jaxmarl.make`. A map or a layout may be given by its name."""
    arguments = dict(options)
    if name in _BRAX_NAMES:
        arguments = {"auto_reset": False, "episode_length": max_steps or 1000, **options}
    elif max_steps and (name.startswith(("MPE", "overcooked", "jaxnav")) or name.endswith("SMAX")):
        arguments["max_steps"] = max_steps  # Or the env's own limit might come first.
    if name.endswith("SMAX") and isinstance(options.get("scenario"), str):
        arguments["scenario"] = _named(options["scenario"], smax_env.MAP_NAME_TO_SCENARIO)
    if name == "overcooked" and isinstance(options.get("layout"), str):
        arguments["layout"] = _named(options["layout"], envs.overcooked_layouts)
    return arguments


def _named(name: str, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise InputError(f"JaxMARL has no map {name!r}. {suggest(name, known)}")
    return known[name]


def _units(state: Any) -> Any:
    """With a scripted enemy, SMAX's state lies inside another."""
    return getattr(state, "state", state)
