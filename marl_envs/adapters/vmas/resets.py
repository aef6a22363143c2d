"""Three ways to reset some rows of a VMAS world. Each result is right in those rows alone."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from marl_envs.adapters.streams import PrivateStream
from marl_envs.adapters.vmas.agents import Agents, sense
from marl_envs.adapters.vmas.catalogue import RESET_IN_BATCHES
from marl_envs.adapters.vmas.changes import plain_attributes
from marl_envs.adapters.vmas.rows import SavedWorld, saved_entities
from marl_envs.core.keys import TimeStep
from marl_envs.snapshot.internals import writes_to
from marl_envs.snapshot.row_arrays import find_arrays, locate, replace_array

# VMAS's constants that may be as long as the batch by chance. Some scenarios keep them by row.
_TABLES = {"_color", "_gravity", "_u_multiplier_tensor", "_u_noise_tensor", "_u_range_tensor"}


def resetter_for(name: str | None, scenario: Any, agents: Agents) -> VmasWay | FromSpare:
    """`name` is that of one of VMAS's own scenarios, or None for a user's."""
    if name in RESET_IN_BATCHES:
        return FromSpare(scenario, agents)
    return (VmasWay if name is None else RowByRow)(scenario, agents)


class VmasWay:
    """For a scenario of which nothing is known. Only the other rows' entities are put back."""

    def __init__(self, scenario: Any, agents: Agents) -> None:
        self._scenario, self._agents = scenario, agents

    def reset(self, mask: Tensor, rows: Tensor, stream: PrivateStream) -> TimeStep:
        with stream:
            return self._reset(mask, rows)

    def _reset(self, mask: Tensor, rows: Tensor) -> TimeStep:
        scenario = self._scenario
        if len(rows) == len(mask):
            scenario.env_reset_world_at(None)
        else:
            saved = saved_entities(scenario.world)  # VMAS places joints again in every row.
            for row in rows.tolist():
                scenario.env_reset_world_at(row)
            saved.restore_except(mask)
        return self._agents.observations(*sense(scenario))

    def forget(self) -> None:
        """Nothing is drawn ahead."""

    def state(self) -> dict[str, Any]:
        return {"built": None, "unplayed": None}

    def load_state(self, objects: dict[str, Any]) -> None:
        """It has none."""


class RowByRow(VmasWay):
    """For VMAS's own scenarios, with all that a reset does to the other rows undone.

    They leave some of the last step in a new episode, such as its info. So the rows are first put
    back as they were before any step.
    """

    def __init__(self, scenario: Any, agents: Agents) -> None:
        super().__init__(scenario, agents)
        self._built, self._unplayed = (SavedWorld(scenario, scenario) for _ in range(2))

    def _reset(self, mask: Tensor, rows: Tensor) -> TimeStep:
        scenario, whole = self._scenario, len(rows) == len(mask)
        (self._built if whole else self._unplayed).restore_except(~mask)
        if whole:
            scenario.env_reset_world_at(None)
            # Some values are drawn only now, and a reset of single rows relies on them.
            self._unplayed = SavedWorld(scenario, scenario)
            return self._agents.observations(*sense(scenario))
        # Joints are placed again in every row, and some scenarios draw one mass for all rows.
        saved = SavedWorld(scenario, scenario)
        masses = [(entity, entity.mass) for entity in scenario.world.entities]
        for row in rows.tolist():
            scenario.env_reset_world_at(row)
        for entity, mass in masses:
            entity.mass = mass
        time_step = self._agents.observations(*sense(scenario))
        saved.restore_except(mask)
        return time_step

    def state(self) -> dict[str, Any]:
        return {"built": self._built.state(), "unplayed": self._unplayed.state()}

    def load_state(self, objects: dict[str, Any]) -> None:
        self._built.load_state(objects["built"])
        self._unplayed.load_state(objects["unplayed"])


class FromSpare:
    """Takes starts from a copy of the scenario, which is reset whole when they are used up."""

    def __init__(self, scenario: Any, agents: Agents) -> None:
        self._scenario, self._agents = scenario, agents
        self._spare = deepcopy(scenario)
        self._size = agents.layout.batch_size
        self._settings = plain_attributes(scenario)
        self._used: int = self._size[0]
        self._first: TimeStep = {}

    def reset(self, mask: Tensor, rows: Tensor, stream: PrivateStream) -> TimeStep:
        settings = plain_attributes(self._scenario)
        if settings != self._settings:  # A curriculum, say: the starts in stock are out of date.
            self._settings = settings
            vars(self._spare).update(deepcopy(settings))
            self.forget()
        taken: slice | Tensor
        if self._used + len(rows) > len(mask) and not self._restock(stream):
            taken, self._used = rows, len(mask)
        else:
            taken = slice(self._used, self._used + len(rows))
            self._used = taken.stop
        for path, fresh in self._state:
            found = locate(self._scenario, path, fresh)
            if found is None or not isinstance(fresh, Tensor):
                continue
            own = found[0][found[1]]
            if path[-1] in _TABLES and torch.equal(own, fresh):
                continue
            start = fresh[taken].to(own.dtype)
            if not torch.equal(own.index_select(0, rows), start):  # Constants stay as they are.
                replace_array(*found, own.index_copy(0, rows, start))
        return {
            key: torch.empty_like(value).index_copy_(0, rows, value[taken])
            for key, value in self._first.items()
        }

    def _restock(self, stream: PrivateStream) -> bool:
        """Returns whether any start suits any row. It doesn't if rows have, say, their own mass."""
        before = {
            path: (x, writes_to(x))
            for path, x in find_arrays(self._spare, self._size)
            if isinstance(x, Tensor) and path[-1] not in _TABLES
        }
        with stream:  # Changing streams is slow, and nothing else here draws.
            self._spare.env_reset_world_at(None)
            self._first = self._agents.observations(*sense(self._spare))
        self._state, self._used = list(find_arrays(self._spare, self._size)), 0
        now = dict(self._state)
        constants = (x for at, (x, n) in before.items() if now.get(at) is x and writes_to(x) == n)
        return all(torch.equal(x, x[:1].expand_as(x)) for x in constants)

    def forget(self) -> None:
        """Drop the starts that were drawn ahead."""
        self._used = self._size[0]

    def state(self) -> dict[str, Any]:
        stock = {"used": self._used, "firsts": self._first}
        return {"spare": self._spare, "spare settings": self._settings, **stock}

    def load_state(self, objects: dict[str, Any]) -> None:
        self._used = objects["used"]
        self._state = list(find_arrays(self._spare, self._size))
