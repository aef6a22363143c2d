"""PettingZoo envs, one for each row."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch

from marl_envs.adapters.agent import Agent
from marl_envs.adapters.arrays import ArrayEngine, Arrays
from marl_envs.adapters.base import arguments_by_row
from marl_envs.adapters.groups import group_layout, groups_by_name
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.pettingzoo import accounts, api
from marl_envs.adapters.pettingzoo.state import state_failure, state_is_observations, state_leaves
from marl_envs.adapters.render import own_frame
from marl_envs.adapters.reseeding import reseeds_itself
from marl_envs.adapters.single_agent import common_spaces
from marl_envs.adapters.spaces import Array
from marl_envs.core import rules
from marl_envs.core.engine import NO_ARGS, ResetArgs, reset_finished
from marl_envs.core.errors import ContractError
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


class _Engine(ArrayEngine):
    """The agents' lives. An episode is over when no agent is left."""

    turn_based: bool

    STATE: ClassVar = {"envs": "_envs", "alive": "_alive", "accounts": "_accounts"}
    takes_options = True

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
        # No space declares a mask in the infos, so it takes a reset to find one.
        infos = [api.start(env, self.turn_based, seed=None)[1] for env in envs][0]  # noqa: RUF015
        spaces = common_spaces(map(api.spaces_of, envs))
        ids = list(spaces)
        names = [str(id) for id in ids]
        if isinstance(group_map, Mapping):
            group_map = {group: [str(x) for x in own] for group, own in group_map.items()}
        groups, entries = groups_by_name(names, group_map), info_entries(info_keys)
        self._state = state_leaves(envs[0]) if return_state else []
        first_infos = {id: _info_with_mask(infos, spaces, id) for id in ids}
        objectives = api.declared_objectives(envs[0], ids)
        self._made_scalar = max(objectives.values()) > 1 and api.pays_numbers(
            envs[0], self.turn_based
        )
        self._agents = {
            id: Agent(id, spaces[id], 1 if self._made_scalar else objectives[id], entries, own)
            for id, own in first_infos.items()
        }
        self._joins = bool(self._state) and all(map(state_is_observations, envs))
        named = dict(zip(names, self._agents.values(), strict=True))
        layout = group_layout(
            torch.Size(size),
            default_device(device),
            groups,
            {name: agent.observed for name, agent in named.items()},
            {name: agent.action_specs for name, agent in named.items()},
            {leaf.key: leaf.spec for leaf in self._state},
            turn_based=self.turn_based,
            births_in_step=True,
            objectives={name: agent.objectives for name, agent in named.items()},
        )
        super().__init__(layout, seed)
        for group, members in groups.items():
            for place, name in enumerate(members):
                named[name].join(layout, group, place)
        self._seldom_changed = {*layout.flags, *(level.alive for level in layout.tree.below)}
        self._alive: list[set[Any]] = [set() for _ in envs]
        self._accounts: dict[int, accounts.Account] = {}  # by row, in a turn-based env
        self._has_warned = False

    @abstractmethod
    def _begin(self, arrays: Arrays, row: int, observations: Any, infos: Any) -> None: ...

    @abstractmethod
    def _advance(self, arrays: Arrays, row: int, chosen: dict[Any, list[Any]]) -> None: ...

    def settings(self) -> dict[str, Any]:
        return arguments_by_row(self._envs)

    def kind_of_env(self, row: int) -> Any:
        return type(getattr(self._envs[row], "unwrapped", self._envs[row]))

    def reseeds_itself(self, row: int) -> bool:
        env, turns = self._envs[row], self.turn_based
        return reseeds_itself(
            env, lambda seed: api.first_observations(env, turns, seed=seed, **self.options_for(row))
        )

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
            first = api.start(self._envs[row], self.turn_based, **self.take_arguments(row))
            self._begin(arrays, row, *first)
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
            getattr(env, "close", lambda: None)()

    def _agent(self, id: Any) -> Agent:
        if id not in self._agents:
            raise ContractError(
                f"The env has an agent {id!r} that is not in its possible_agents. List there every "
                "agent that may join."
            )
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

    def _write_state(self, arrays: Arrays, row: int, observations: Any, over: bool) -> None:
        """Some envs have no state once the episode is `over`. The one before then stays."""
        if not self._state:
            return
        env = self._envs[row]
        try:
            if self._joins and len(observations) == len(self._agents):
                state = np.concatenate([observations[id] for id in self._agents], axis=None)
            else:
                state = env.state()
            values = [leaf.read(state) for leaf in self._state]
        except Exception as error:
            if not over:
                raise state_failure(env, error) from error
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    "The last state of each episode will be that of the step before. "
                    f"{state_failure(env, error)}",
                    stacklevel=2,
                )
            return
        for leaf, value in zip(self._state, values, strict=True):
            arrays[leaf.key][row] = value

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

    def _begin(self, arrays: Arrays, row: int, observations: Any, infos: Any) -> None:
        for id in self._envs[row].agents:
            self._set_life(arrays, row, id)
            self._observe(arrays, row, id, observations, infos)
        self._write_state(arrays, row, (), over=False)

    def _advance(self, arrays: Arrays, row: int, chosen: dict[Any, list[Any]]) -> None:
        env, alive = self._envs[row], self._alive[row]
        acted = [id for id in env.agents if id in alive]
        observations, rewards, terminations, truncations, infos = env.step(
            {id: chosen[id][row] for id in acted}
        )
        for id in acted:
            agent = self._agents[id]
            arrays[agent.reward][row, agent.place] = agent.earned(rewards.get(id, 0.0))
        if (
            env.agents == acted
            and observations.keys() >= alive
            and not (any(terminations.values()) or any(truncations.values()))
        ):  # As on most steps, nobody comes or goes.
            for id in acted:
                self._agents[id].write(arrays, row, observations[id], infos.get(id, {}), True)
            return self._write_state(arrays, row, observations, over=False)
        for id in dict.fromkeys((*acted, *env.agents)):
            flags = bool(terminations.get(id)), bool(truncations.get(id))
            if id not in alive and any(flags):
                continue  # It ended earlier, and the env still lists it.
            if id not in alive or any(flags):
                self._set_life(arrays, row, id, *flags)
            if id in env.agents or any(flags):
                self._observe(arrays, row, id, observations, infos)
        self._require_present(row)
        self._write_state(arrays, row, observations, over=not alive)

    def _observe(self, arrays: Arrays, row: int, id: Any, observations: Any, infos: Any) -> None:
        if id not in observations:
            raise ContractError(
                f"The env returned no observation for {id!r}. An agent needs one from the step on "
                "which it joins to the step on which it ends."
            )
        acts = id in self._alive[row]
        self._agents[id].write(arrays, row, observations[id], infos.get(id, {}), acts)


class TurnEngine(_Engine):
    """A step is one move. The extra turns that PettingZoo gives finished agents are not steps.

    If an agent comes back during those turns, it is shown as dead first. Nobody acts on the next
    step, which only starts its new life.
    """

    turn_based = True

    def _begin(self, arrays: Arrays, row: int, observations: Any, infos: Any) -> None:
        self._accounts[row] = accounts.new_account()
        self._settle(arrays, row, moved=False)

    def _advance(self, arrays: Arrays, row: int, chosen: dict[Any, list[Any]]) -> None:
        env, account = self._envs[row], self._accounts.get(row)  # An old snapshot has none.
        mover, paid = self._agents[env.agent_selection], list(self._alive[row])
        if moves := bool(arrays[mover.group, ACTING][row, mover.place]):
            env.step(chosen[mover.id][row])
            arrays[mover.group, ACTING][row, mover.place] = False
        # A wrapper that makes numbers of vectors does so in `last()` alone.
        rewards = env.rewards if moves and not self._made_scalar else {}
        earned = {id: self._agents[id].earned(rewards.get(id, 0.0)) for id in paid}
        for id, reward in earned.items() if account else ():
            accounts.note_paid(self._accounts[row], id, reward)
        self._settle(arrays, row, moves)
        for id, reward in earned.items():
            agent, owed = self._agents[id], account["owed"].pop(id, 0.0) if account else 0.0
            arrays[agent.reward][row, agent.place] = reward + owed

    def _settle(self, arrays: Arrays, row: int, moved: bool) -> None:
        """Take the extra turns that are due. Lives that start when nobody has `moved` are known."""
        env, alive, ended = self._envs[row], self._alive[row], set()
        account = self._accounts.get(row)
        died: set[Any] = set()  # `ended` loses those that have had their extra turn
        comebacks: dict[Any, tuple[Any, Any]] = {}  # read at once, since extra turns clear rewards
        over = all(env.terminations[id] or env.truncations[id] for id in env.agents)
        self._write_state(arrays, row, (), over)
        for _ in range(len(self._agents) + 1):
            back = set()
            for id in env.agents:
                flags = bool(env.terminations[id]), bool(env.truncations[id])
                if id in died and not any(flags):
                    back.add(id)
                    comebacks.setdefault(id, self._pay_at_birth(row, id))
                elif (id in alive) == any(flags):
                    self._set_life(arrays, row, id, *flags)
                    if any(flags):  # Its extra turn removes it, so it must look now.
                        self._look(arrays, row, id, acts=False)
                        ended.add(id)
                        died.add(id)
                    elif account and moved:
                        accounts.note_birth(account, id, *self._pay_at_birth(row, id))
            selected = env.agent_selection
            if back and (selected in alive or selected in back):
                break
            if selected in alive or (selected in ended and selected in env.agents):
                self._note_turn(row, selected, env.last(observe=False)[1])
                ended.discard(selected)
            # Once all have ended, they take their turns only if nothing else shows their rewards.
            unread = ended and selected in env.agents and api.has_own_last(env)
            if selected in alive or not (alive or unread):
                break
            env.step(None)
            if account:
                accounts.note_extra_turn(account, selected)
        else:
            raise ContractError("The env keeps selecting finished agents after their None step.")
        for id in ended:
            agent, kept = self._agents[id], api.kept_sum(env, id)
            # A wrapper may have changed the number of objectives in `rewards`, and not in the sum.
            fits = self._made_scalar or np.size(kept) == agent.objectives
            if account and kept is not None and fits:
                accounts.note_death(account, id, agent.earned(kept))
        for id in back if account else ():
            accounts.note_birth(self._accounts[row], id, *comebacks[id])
        self._require_present(row)
        for id in env.agents:
            if id in alive:
                agent, acts = self._agents[id], id == env.agent_selection and not back
                self._look(arrays, row, id, acts)
                arrays[agent.group, ACTING][row, agent.place] = acts

    def _look(self, arrays: Arrays, row: int, id: Any, acts: bool) -> None:
        env = self._envs[row]
        if (observation := env.observe(id)) is not None or acts:
            self._agents[id].write(arrays, row, observation, env.infos[id], acts)

    def _pay_at_birth(self, row: int, id: Any) -> tuple[Any, Any]:
        """Its entry in `rewards`, and the env's own sum."""
        env = self._envs[row]
        bonus = 0.0 if self._made_scalar else env.rewards.get(id, 0.0)
        return self._agents[id].earned(bonus), api.kept_sum(env, id)

    def _note_turn(self, row: int, id: Any, shown: Any) -> None:
        if row in self._accounts and shown is not None:
            kept = api.kept_sum(self._envs[row], id)
            accounts.note_turn(self._accounts[row], id, self._agents[id].earned(shown), kept)


def _info_with_mask(infos: Any, spaces: dict[Any, Any], id: Any) -> dict[str, Any]:
    """If any agent has a mask in its info, all have. One with the same actions shows its form."""
    masks = {x: own[ACTION_MASK] for x, own in infos.items() if x in spaces and ACTION_MASK in own}
    alike = (masks[x] for x in (id, *masks) if x in masks and spaces[x][1] == spaces[id][1])
    return {ACTION_MASK: deepcopy(next(alike, None))} if masks else {}
