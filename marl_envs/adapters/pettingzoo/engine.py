"""PettingZoo envs, one for each row."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from marl_envs.adapters.arrays import ArrayEngine, Arrays
from marl_envs.adapters.base import arguments_by_row
from marl_envs.adapters.groups import group_layout, groups_by_name
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.pettingzoo.agents import Agent
from marl_envs.adapters.pettingzoo.state import state_is_observations, state_leaves
from marl_envs.adapters.render import own_frame
from marl_envs.adapters.single_agent import common_spaces
from marl_envs.adapters.spaces import Array, fitted
from marl_envs.core import rules
from marl_envs.core.engine import NO_ARGS, ResetArgs, reset_finished
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import (
    ACTING,
    ACTION_MASK,
    ALIVE,
    DONE,
    TERMINATED,
    TRUNCATED,
    TimeStep,
)
from marl_envs.core.masks import Masks, derived_ending
from marl_envs.env.base import default_device
from marl_envs.env.render import Image

_FLOAT = np.dtype(np.float32)
_NUMBERS = float, int, np.floating, np.integer


class _Engine(ArrayEngine):
    """The agents' lives. An episode is over when no agent is left."""

    turn_based: bool

    STATE: ClassVar = {"envs": "_envs", "alive": "_alive"}

    def __init__(
        self,
        envs: list[Any],
        size: tuple[int, ...],
        seed: int | None,
        group_map: Any,
        info_keys: Any,
        return_state: bool,
        device: Any = None,
    ) -> None:
        self._envs, self.simulator = envs, envs if size else envs[0]
        ids = list(common_spaces(map(_spaces, envs)))
        names = [str(id) for id in ids]
        if isinstance(group_map, Mapping):
            group_map = {group: [str(x) for x in own] for group, own in group_map.items()}
        groups, entries = groups_by_name(names, group_map), info_entries(info_keys)
        # No space declares a mask in the infos, so it takes a reset to find one.
        infos = [self._start(env, None)[1] for env in envs][0]  # noqa: RUF015
        masked = any(ACTION_MASK in infos.get(id, ()) for id in ids)
        self._agents = {id: Agent(envs[0], id, entries, masked) for id in ids}
        self._state = state_leaves(envs[0]) if return_state else []
        self._joins = bool(self._state) and all(map(state_is_observations, envs))
        named = dict(zip(names, self._agents.values(), strict=True))
        layout = group_layout(
            torch.Size(size),
            default_device(device),
            groups,
            {name: agent.observed for name, agent in named.items()},
            {name: {x.key: x.spec for x in a.actions.leaves} for name, a in named.items()},
            {leaf.key: leaf.spec for leaf in self._state},
            turn_based=self.turn_based,
            births_in_step=True,
        )
        super().__init__(layout, seed)
        for group, members in groups.items():
            for place, name in enumerate(members):
                named[name].join(layout, group, place)
        self._seldom_changed = {*layout.flags, *(level.alive for level in layout.tree.below)}
        self._alive: list[set[Any]] = [set() for _ in envs]

    @abstractmethod
    def _start(self, env: Any, seed: int | None) -> tuple[Any, Any]:
        """Reset `env`, and return its observations, if it gives any, and its infos."""

    @abstractmethod
    def _begin(self, arrays: Arrays, row: int, seed: int | None) -> None: ...

    @abstractmethod
    def _advance(self, arrays: Arrays, row: int, chosen: dict[Any, list[Any]]) -> None: ...

    def settings(self) -> dict[str, Any]:
        return arguments_by_row(self._envs)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        draw = super().reset
        time_step = draw(masks)
        return (
            time_step if all(self._alive) else reset_finished(self.layout, draw, time_step, masks)
        )

    def reset_rows(self, rows: Array) -> Arrays:
        arrays = self.copies(rewards=False)
        for array in arrays.values():
            array[rows] = 0
        for row in rows.tolist():
            self._alive[row].clear()
            self._begin(arrays, row, self.seeds.pop(row, None))
        return self._with_endings(arrays)

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        arrays = self.copies(rewards=True, shared=self._seldom_changed)
        chosen = {id: agent.chosen(actions) for id, agent in self._agents.items()}
        for row in rows.tolist():
            self._advance(arrays, row, chosen)
        return self._with_endings(arrays)

    def render(self, row: int) -> Image:
        return own_frame(self._envs[row])

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _agent(self, id: Any) -> Agent:
        if id not in self._agents:
            raise ContractError(f"The env has an agent {id!r} that is not in its possible_agents.")
        return self._agents[id]

    def _set_life(
        self, arrays: Arrays, row: int, id: Any, terminated: bool = False, truncated: bool = False
    ) -> None:
        agent, done = self._agent(id), rules.is_done(terminated, truncated)
        flags = {ALIVE: not done, DONE: done, TERMINATED: terminated, TRUNCATED: truncated}
        for name, value in flags.items():
            key = agent.group, name
            if arrays[key] is self.shown[key]:
                arrays[key] = arrays[key].copy()
            arrays[key][row, agent.place] = value
        (self._alive[row].discard if done else self._alive[row].add)(id)

    def _pay(self, arrays: Arrays, row: int, rewards: Mapping[Any, Any]) -> None:
        for id in self._alive[row]:
            agent, reward = self._agents[id], rewards.get(id, 0.0)
            if not isinstance(reward, _NUMBERS):
                reward = fitted(reward, agent.reward, (), _FLOAT)
            arrays[agent.reward][row, agent.place] = reward

    def _write_state(self, arrays: Arrays, row: int, observations: Any = ()) -> None:
        state: Any
        if self._joins and len(observations) == len(self._agents):
            state = np.concatenate([observations[id] for id in self._agents], axis=None)
        else:
            state = self._envs[row].state() if self._state else None
        for leaf in self._state:
            arrays[leaf.key][row] = leaf.read(state)

    def _require_present(self, row: int) -> None:
        for id in self._alive[row].difference(self._envs[row].agents):
            raise ContractError(
                f"Agent {id!r} left env.agents with neither terminated nor truncated set. Set one "
                "of them on its last step."
            )

    def _with_endings(self, arrays: Arrays) -> Arrays:
        if not all(self._alive):
            groups = self.layout.tree.below
            keys = [key for level in groups for key in (*level.flags, level.alive)]
            time_step = {key: torch.from_numpy(arrays[key]) for key in keys}
            terminated, truncated = derived_ending(groups, time_step, False, may_truncate=True)
            assert truncated is not None
            arrays[TERMINATED,], arrays[TRUNCATED,] = terminated.numpy(), truncated.numpy()
            arrays[DONE,] = rules.is_done(arrays[TERMINATED,], arrays[TRUNCATED,])
        return arrays


class ParallelEngine(_Engine):
    turn_based = False

    def _start(self, env: Any, seed: int | None) -> tuple[Any, Any]:
        observations, infos = env.reset(seed=seed)
        return observations, infos

    def _begin(self, arrays: Arrays, row: int, seed: int | None) -> None:
        env = self._envs[row]
        observations, infos = self._start(env, seed)
        for id in env.agents:
            self._set_life(arrays, row, id)
            self._observe(arrays, row, id, observations, infos)
        self._write_state(arrays, row)

    def _advance(self, arrays: Arrays, row: int, chosen: dict[Any, list[Any]]) -> None:
        env, alive = self._envs[row], self._alive[row]
        acted = [id for id in env.agents if id in alive]
        observations, rewards, terminations, truncations, infos = env.step(
            {id: chosen[id][row] for id in acted}
        )
        self._pay(arrays, row, rewards)
        self._write_state(arrays, row, observations)
        if (
            env.agents == acted
            and observations.keys() >= alive
            and not (any(terminations.values()) or any(truncations.values()))
        ):  # As on most steps, nobody comes or goes.
            for id in acted:
                self._agents[id].write(arrays, row, observations[id], infos.get(id, {}), True)
            return
        for id in dict.fromkeys((*acted, *env.agents)):
            flags = bool(terminations.get(id)), bool(truncations.get(id))
            if id not in alive and any(flags):
                continue  # It ended earlier, and the env still lists it.
            if id not in alive or any(flags):
                self._set_life(arrays, row, id, *flags)
            if id in env.agents or any(flags):
                self._observe(arrays, row, id, observations, infos)
        self._require_present(row)

    def _observe(self, arrays: Arrays, row: int, id: Any, observations: Any, infos: Any) -> None:
        if id not in observations:
            raise ContractError(
                f"The env returned no observation for {id!r}. An agent needs one from the step on "
                "which it joins to the step on which it ends."
            )
        acts = id in self._alive[row]
        self._agents[id].write(arrays, row, observations[id], infos.get(id, {}), acts)


class TurnEngine(_Engine):
    """A step is one move. The extra turns that PettingZoo gives finished agents are not steps."""

    turn_based = True

    def _start(self, env: Any, seed: int | None) -> tuple[Any, Any]:
        env.reset(seed=seed)
        return None, env.infos

    def _begin(self, arrays: Arrays, row: int, seed: int | None) -> None:
        self._start(self._envs[row], seed)
        self._settle(arrays, row)

    def _advance(self, arrays: Arrays, row: int, chosen: dict[Any, list[Any]]) -> None:
        env = self._envs[row]
        mover = self._agents[env.agent_selection]
        env.step(chosen[mover.id][row])
        arrays[mover.group, ACTING][row, mover.place] = False
        self._pay(arrays, row, env.rewards)
        self._settle(arrays, row)

    def _settle(self, arrays: Arrays, row: int) -> None:
        env, alive = self._envs[row], self._alive[row]
        self._write_state(arrays, row)
        for _ in range(len(self._agents) + 1):
            for id in env.agents:
                flags = bool(env.terminations[id]), bool(env.truncations[id])
                if (id in alive) == any(flags):
                    self._set_life(arrays, row, id, *flags)
                    if any(flags):  # Its extra turn removes it, so it must look now.
                        self._agents[id].write(arrays, row, env.observe(id), env.infos[id], False)
            if not alive or env.agent_selection in alive:
                break
            env.step(None)
        else:
            raise ContractError("The env keeps selecting finished agents after their None step.")
        self._require_present(row)
        for id in env.agents:
            if id in alive:
                agent, acts = self._agents[id], id == env.agent_selection
                agent.write(arrays, row, env.observe(id), env.infos[id], acts)
                arrays[agent.group, ACTING][row, agent.place] = acts


def _spaces(env: Any) -> dict[Any, tuple[Any, Any]]:
    ids = getattr(env, "possible_agents", None)
    if not ids:
        raise InputError(
            f"{type(env.unwrapped).__name__} has no possible_agents, and a batch needs a fixed "
            "place for each agent. List every agent that may join."
        )
    return {id: (env.observation_space(id), env.action_space(id)) for id in ids}
