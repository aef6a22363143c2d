"""The base for users' own transforms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Unbounded

from marl_envs.core.engine import payees
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import STEP, Key, TimeStep, as_key, is_under, nested_key, show
from marl_envs.core.layout import Layout, zeros
from marl_envs.core.masks import Masks, passed_down
from marl_envs.core.validation import conform, form_of
from marl_envs.env.packing import Packer, copied
from marl_envs.snapshot.row_arrays import save_declared_rows
from marl_envs.transforms.base import Slot, Tracker
from marl_envs.transforms.groups import GroupTransform, taking_part


class AgentTransform(GroupTransform):
    """Subclass this and write `on_reset` and `on_step`. Neither has to look at a mask.

    Both get one group's `TensorDict` and return new values by name, for all its rows and agents.
    Those of `on_reset` are kept where a life starts, and those of `on_step` where the agent was
    alive, or is paid after its death, and its row not frozen. A name that starts with "_" is kept
    out of the env's data.

    Args:
        groups: a group's name or a list of them; by default all.
    """

    _reads_last_rewards = True

    def on_reset(self, agents: TensorDictBase) -> Mapping[Any, Tensor]:
        """The values at the start of a life. It is first called on zeros, to learn their shapes."""
        return {}

    def on_step(self, agents: TensorDictBase, last: dict[Any, Tensor]) -> Mapping[Any, Tensor]:
        """The values after a step, given the `last` ones. `agents` has "action" and "reward" too.

        Its "_step" is true for the agents whose values are kept, so learn from those alone.
        Values that it leaves out stay as they were. It may also return a new "reward"; the
        `last` one is 0 at the start of a life.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an on_step(agents, last) method.")

    def _slots(self, layout: Layout) -> list[Slot]:
        slots, blank, packer = [], zeros(layout.observed), Packer(layout)
        self._warn_of_lost_lives(layout)
        for path in self._paths(layout):
            size = layout.nodes[path]
            for name, value in self.on_reset(_group(packer, blank, path)).items():
                key = (*path, *as_key(name))
                if not isinstance(value, Tensor) or value.shape[: len(size)] != size:
                    raise ContractError(
                        f"In what {type(self).__name__}.on_reset returned, {show(key)} must be a "
                        f"tensor whose shape starts with {tuple(size)}."
                    )
                spec = Unbounded(value.shape, dtype=value.dtype, device=layout.device)
                slots.append(Slot(key, spec, source=key if key in layout.observations else ()))
            rewards = {key: spec for key, spec in layout.rewards.items() if key[:-1] == path}
            slots += [Slot(key, spec, source=key) for key, spec in rewards.items()]
        return slots

    def _first(self, tracker: Tracker, time_step: TimeStep, masks: Masks | None) -> TimeStep:
        observed = {key: time_step[key] for key in tracker.inner.observed}
        values: TimeStep = {}
        for path in self._paths(tracker.inner):
            result = self.on_reset(_group(tracker.reader.packer, observed, path))
            values.update(self._checked(tracker, path, result, "on_reset"))
        return values

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        layout = tracker.inner
        actions = {key: tracker.inputs[key] for key in layout.actions}
        shown = {**time_step, **passed_down(layout.tree, time_step), **actions}
        rewards = {key: time_step[key] for key in layout.rewards if key in tracker.shown}
        values = {**tracker.last, **rewards}
        previous = {**{key: tracker.zeros[key] for key in rewards}, **tracker.last}
        saved = None if tracker.step_mask is None else save_declared_rows(self, layout.batch_size)
        for path in self._paths(layout):
            shown[(*path, STEP)] = _stepping(tracker, path)
            own = copied({k: x for k, x in previous.items() if is_under(k, path)})
            last = {nested_key(key[len(path) :]): value for key, value in own.items()}
            result = self.on_step(_group(tracker.reader.packer, shown, path), last)
            for key, value in self._checked(tracker, path, result, "on_step").items():
                kept = payees(layout, tracker.before, key, value.shape)
                values[key] = value if kept is None else torch.where(kept, value, values[key])
        if saved is not None and tracker.step_mask is not None:
            saved.restore_except(tracker.step_mask)
        return values

    def _checked(
        self, tracker: Tracker, path: Key, result: Mapping[Any, Any], hook: str
    ) -> TimeStep:
        source = f"In what {type(self).__name__}.{hook} returned, "
        specs, values = {slot.key: slot.spec for slot in tracker.slots}, {}
        for name, value in result.items():
            key = (*path, *as_key(name))
            if key not in specs:
                raise ContractError(f"{source}{show(key)} is new. Give it a start in on_reset.")
            form = form_of(specs[key], tracker.layout.device)
            values[key] = conform(value, key, form, ContractError, source).clone()
        return values


def _stepping(tracker: Tracker, path: Key) -> Tensor:
    layout = tracker.inner
    shape = torch.Size((*layout.nodes[path], 1))
    agents = payees(layout, tracker.before, (*path, STEP), shape)
    if (agents := taking_part(agents, tracker.step_mask, shape)) is None:
        return torch.ones(shape, dtype=torch.bool, device=layout.device)
    return agents.expand(shape)


def _group(packer: Packer, time_step: TimeStep, path: Key) -> TensorDictBase:
    data = packer.pack(copied({key: x for key, x in time_step.items() if is_under(key, path)}))
    return data.get(path) if path else data
