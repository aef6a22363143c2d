"""How an export steps, resets and seeds an env, through the boundary's own checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.adapters.spaces import Array
from marl_envs.core.alignment import align
from marl_envs.core.engine import Outcome
from marl_envs.core.errors import CallOrderError, InputError
from marl_envs.core.keys import TimeStep
from marl_envs.core.masks import Masks, with_endings
from marl_envs.core.seeding import Seeding, checked_seed
from marl_envs.env.base import Env, require_env
from marl_envs.env.boundary import Boundary
from marl_envs.env.from_torchrl import close_env
from marl_envs.env.guard import Result
from marl_envs.env.inputs import read_options
from marl_envs.env.link import engine_of
from marl_envs.env.specs import groups_of
from marl_envs.views.agents_as_batch import AgentRows, AgentsAsBatch
from marl_envs.views.flat_batch import FlatBatch
from marl_envs.views.single_agents import for_single_agents


class Driver(Boundary):
    """A boundary that takes and gives time steps. Copy their tensors before they go out.

    `sims` is the env with one batch dimension. With `agent_rows`, time steps are instead of
    `AgentsAsBatch`, if the env has a group.
    """

    def __init__(self, env: EnvBase, agent_rows: bool) -> None:
        self.env = inner = require_env(env, "The env to export")
        # Rows can wait only if it is known which of them share a simulation.
        while agent_rows and type(inner) in (AgentsAsBatch, FlatBatch):
            inner = inner.base_env
        flat = inner if len(inner.batch_size) == 1 else FlatBatch(inner)
        self.sims = for_single_agents(engine_of(flat))
        self.sim_count = inner.batch_size.numel()
        lifted = agent_rows and groups_of(self.sims.layout)
        super().__init__(AgentRows(self.sims) if lifted else self.sims)
        self._ours = inner if isinstance(inner, Env) else None
        self._left: TimeStep | None = None  # the env's own current time step after our last call

    @property
    def current(self) -> TimeStep:
        return self._require_started("go on")

    @property
    def started(self) -> bool:
        """Whether the env is where this driver left it, and can take a step."""
        moved = self._ours is not None and self._ours._boundary.engine.current is not self._left
        return bool(self.engine.current) and not moved

    def shown(self, time_step: TimeStep) -> TimeStep:
        """`time_step`, in which the agents have the endings of their episodes."""
        return with_endings(self.layout.tree, time_step)

    def idle_actions(self) -> TimeStep:
        """Valid actions for every agent, to be written over for those that act."""
        rules = self.actions.rules.items()
        return {key: x.idle.clone(memory_format=torch.contiguous_format) for key, x in rules}

    def check_actions(self, actions: TimeStep) -> TimeStep:
        return self.actions.read(actions, self._require_started("step"), None)

    def step_and_reset_flat(self, actions: TimeStep) -> Outcome:
        inputs, step_mask = self.read_inputs(actions, self._require_started("step"), None)
        return self.run(self.step_then_reset, inputs, step_mask, None)

    def ended_rows(self, current: TimeStep) -> Tensor | None:
        """`Rows` says which simulations wait: one whose agents are all gone may have to go on."""
        return None if isinstance(self.engine, AgentRows) else super().ended_rows(current)

    def reset_flat(self, masks: Masks) -> TimeStep:
        """Reset what `masks` select, if anything."""
        return self.run(self.engine.reset, masks) if masks else self.current

    def restart(
        self,
        masks: Masks | None = None,
        seed: int | Sequence[int | None] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> TimeStep:
        """A trainer's reset, of everything or of `masks`. A list has a seed for each simulation.

        The seed goes to the simulations that start a new episode, and the options to all in which
        `masks` has a row.
        """
        self.require_open()
        values = read_options(self.sims.layout, options) if options else {}
        whole = touched = ~self.sims.layout.step_mask_spec.zero()
        if masks is not None:
            self._require_started("reset only some rows")
            inner = self.engine.inner_masks(masks) if isinstance(self.engine, AgentRows) else masks
            whole = inner.whole_rows() if inner else ~whole
            touched = align(masks.rows(), whole.shape)
        if seed is not None:
            self._seed(seed, whole)
        if values:
            self.sims.set_options(values, touched)
        first = self.run(self.engine.reset, masks)
        self.mark_healthy()
        return first

    def row_mask(self, rows: Array) -> Tensor:
        """A flat array, in the shape of the root's flags."""
        return torch.from_numpy(rows).view(self.layout.tree.row_shape).to(self.layout.device)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            close_env(self.env)

    def _seed(self, seed: int | Sequence[int | None], whole: Tensor) -> None:
        layout, sims = self.sims.layout, np.flatnonzero(whole.cpu()).tolist()
        if isinstance(seed, Sequence):
            # Each is seeded as an env of its own would be.
            seeds = [(checked_seed(seed[x]), {x: 0}) for x in sims if seed[x] is not None]
        else:
            seeds = [(checked_seed(seed), {x: x for x in sims})] if sims else []
        if len(seeds) == 1 and len(seeds[0][1]) == self.sim_count:
            return self.sims.seed(Seeding(seeds[0][0]))
        if seeds and (layout.rows_interact or not layout.seeds_episodes):
            raise InputError(
                "This env takes one seed for all of its rows. Give one number, in a reset of every "
                "row, and no seed in other resets."
            )
        for number, own in seeds:
            streams = torch.full(whole.shape, -1)
            streams[list(own), 0] = torch.tensor(list(own.values()))
            self.sims.seed_episodes(number, streams.to(layout.device))

    def _require_started(self, action: str) -> TimeStep:
        current = super()._require_started(action)
        if not self.started:
            raise CallOrderError(
                f"Can't {action}: the env has been stepped or reset other than through this "
                "export. Call reset(), and give each export an env of its own."
            )
        return current

    def run(self, call: Callable[..., Result], *args: Any) -> Result:
        result = super().run(call, *args)
        self._left = None if self._ours is None else self._ours._boundary.engine.current
        return result
